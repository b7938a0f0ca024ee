"""From a head's scores to timed words, with the search, LM and lexicon that were asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sonant.lm.ngram import SPECIAL_WORDS
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import NeuralLmFile
from sonant.model.model import Model
from sonant.recognition.transcript import Transcript, Word
from sonant.search.base import DEFAULT_SEARCH, GreedySettings, Hypothesis, Searcher, SearchSettings
from sonant.search.beam import BeamSettings, WordSearchSettings
from sonant.search.hotwords import Hotwords, read_hotwords, splice_hotwords
from sonant.search.lexicon import SearchLexicon
from sonant.search.rescoring import RescoreSettings
from sonant.search.scorers import Scorer, SearchRole, Token
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, as_path_list, looks_like_model
from sonant.utils.settings import SettingError

# A strong boost fills the beam with false starts of phrases, which crowd out the true ones. So a
# search with this much comes first.
_MODERATE_BOOST = 4.0


class TranscriptDecoder:
    def __init__(
        self,
        search: SearchSettings,
        language: SearchLexicon,
        frame_seconds: float,
        phrases: Sequence[str] = (),
        role: SearchRole = "other",
    ) -> None:
        """`role` is that of the head, which decides how to search where greedy will not do."""
        self._frame_seconds = frame_seconds
        if (
            isinstance(search, GreedySettings) and language.phone_tokenizer
        ):  # Phones need a search to be words.
            search = as_word_search(search, role, language := language.without_lms())
        self.search, self.language = search, language
        self._searcher, self._hotword_searchers = search.build(language), list[Searcher]()
        if phrases:
            wide = as_word_search(search, role, language)
            boosted = replace(language, hotwords=phrases, is_quiet=True)
            for boost in sorted({min(wide.boost, _MODERATE_BOOST), wide.boost}):
                settings = wide.model_copy(update={"nbest": 1, "boost": boost})
                self._hotword_searchers.append(settings.build(boosted))

    @classmethod
    def for_head(
        cls,
        model: Model,
        head: TextHead,
        search: SearchSettings,
        language: SearchLexicon,
        phrases: Sequence[str] = (),
    ) -> Self:
        if objection := search.validate_for(model.search_heads(head), language):
            raise SettingError(("search",), objection)
        return cls(search, language, head.frame_seconds, phrases, head.settings.role)

    @classmethod
    def greedy_tokens(cls, model: Model, head: TextHead) -> Self:
        """Greedy, and writing the very symbols that the head hears."""
        language = SearchLexicon(head.tokenizer.token_level(), model.settings.text)
        return cls.for_head(model, head, GreedySettings(), language)

    @classmethod
    def from_options(
        cls,
        model: Model,
        head: TextHead,
        *,
        greedy: bool = False,
        beam: int | None = None,
        lm: StrPaths | None = None,
        lexicon: StrPath | None = None,
        boost: Hotwords = (),
        search: Mapping[str, Any] | None = None,
        encoding: str | None = None,
    ) -> Self:
        """The model's own decoder, changed as `sonant.load` describes."""
        changes = {**(search or {}), **({} if beam is None else {"size": beam})}
        phrases = read_hotwords(boost, encoding)
        language = load_language(model, head, lm, lexicon, encoding)
        if greedy:
            if changes or lm or (lexicon and not language.phone_tokenizer):
                raise SonantError("--greedy has no beam, LM or lexicon. Leave out it, or those.")
            language = replace(
                language.without_lms(), lexicon=language.lexicon if lexicon else None
            )
        is_own = not greedy and _matches_main_head(model, head)
        chosen = model.settings.search_for(head.name) if is_own else GreedySettings()
        if isinstance(chosen, WordSearchSettings) and _lm_lacks_model_words(model, language):
            chosen = chosen.model_copy(update={"vocabulary": "open"})
        if changes or (not greedy and (lm or lexicon)):
            chosen = _override_search(chosen, changes, head.settings.role, language, bool(lexicon))
            idle = chosen.unused_settings(
                model.search_heads(head), replace(language, hotwords=phrases)
            )
            for key in idle.keys() & changes.keys():
                raise SettingError(("search", key), f"it would do nothing, as {idle[key]}")
            if (
                any(map(looks_like_model, as_path_list(lm)))
                and "neural_weight" not in chosen.dump()
            ):
                raise SettingError(("search", "kind"), "it takes no neural LM. Try rescore.")
        return cls.for_head(model, head, chosen, language, phrases)

    def __call__(self, scorer: Scorer, durations: Sequence[float]) -> list[Transcript]:
        found = self._searcher(scorer)
        for boosted_search in self._hotword_searchers:
            pairs = zip(found, boosted_search(scorer), strict=True)
            units = self.language.tokenizer
            found = [
                [splice_hotwords(one, boosted[0], units) for one in plain]
                for plain, boosted in pairs
            ]
        return [self._to_transcript(*pair) for pair in zip(found, durations, strict=True)]

    def _to_transcript(self, hypotheses: list[Hypothesis], duration: float) -> Transcript:
        by_text: dict[str, Transcript] = {}
        for words, score in hypotheses:
            timed = (
                make_timed_word(w.word, w.tokens, self._frame_seconds, duration) for w in words
            )
            one = Transcript(tuple(timed), duration, score=round(score - hypotheses[0].score, 4))
            by_text.setdefault(one.text, one)
        best, *others = by_text.values()
        return replace(best, alternatives=tuple(others)) if others else best


def make_timed_word(
    word: str, tokens: Sequence[Token], frame_seconds: float, duration: float
) -> Word:
    end = min(round(tokens[-1].end * frame_seconds, 3), duration)
    start = min(round(tokens[0].start * frame_seconds, 3), end)
    return Word(word, start, end, round(min(token.probability for token in tokens), 4))


def as_word_search(
    search: SearchSettings, role: SearchRole, language: SearchLexicon
) -> WordSearchSettings:
    """`search`, or if that has no use for the language, the usual one for a head of this role."""
    if not isinstance(search, WordSearchSettings):
        search = SearchSettings.parse(DEFAULT_SEARCH[role])
    if type(search) is BeamSettings and language.neural_lms:
        return RescoreSettings.parse(search.dump() | {"kind": "rescore"})
    assert isinstance(search, WordSearchSettings)
    return search


def load_language(
    model: Model,
    head: TextHead,
    lm: StrPaths | None = None,
    lexicon: StrPath | None = None,
    encoding: str | None = None,
) -> SearchLexicon:
    """With the model's own n-gram LM, neural LMs and lexicon, where no file is named for them."""
    language = SearchLexicon(head.tokenizer, model.settings.text, is_quiet=not (lm or lexicon))
    if _matches_main_head(model, head):
        own = [one for one in model.neural_lms if one.tokenizer.tokens == head.tokenizer.tokens]
        language = replace(language, lm=model.lm, lexicon=model.lexicon, neural_lms=own)
    if neural := [
        NeuralLmFile(one).load_for(head) for one in as_path_list(lm) if looks_like_model(one)
    ]:
        language = replace(language, neural_lms=neural)
    if ngrams := [one for one in as_path_list(lm) if not looks_like_model(one)]:
        from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

        if len(ngrams) > 1:
            raise SonantError("Only one n-gram LM can be used. Make one from all the texts.")
        language = replace(language, lm=load_arpa(Path(ngrams[0]).expanduser(), encoding))
    if lexicon:
        words = head.tokenizer.read_lexicon(
            Path(lexicon).expanduser(), model.settings.text, encoding
        )
        language = replace(language, lexicon=words)
    return language


def _matches_main_head(model: Model, head: TextHead) -> bool:
    """Whether it writes what the main head does, for which the model's LM and search are."""
    main = model.text_head()
    return (head.spelling.transcript, head.tokenizer.scored_as) == (
        main.spelling.transcript,
        main.tokenizer.scored_as,
    )


def _lm_lacks_model_words(model: Model, language: SearchLexicon) -> bool:
    """Whether another LM lacks words of the model's own. Tuning may have shown that the model's
    vocabulary is closed, but that says nothing for a smaller one."""
    if not model.lm or language.lm is model.lm or language.lexicon or language.phone_tokenizer:
        return False
    return any(word not in language.lm_word_ids for word in model.lm.words[len(SPECIAL_WORDS) :])


def _override_search(
    search: SearchSettings,
    changes: dict[str, Any],
    role: SearchRole,
    language: SearchLexicon,
    is_listed: bool,
) -> SearchSettings:
    """Settings carry over from `search` into another kind, if both go by frames."""
    search = as_word_search(search, role, language)
    kind = changes.get("kind", search.kind)
    new = SearchSettings.parse({"kind": kind}, ("search",))
    is_alike = kind == search.kind or (
        isinstance(search, BeamSettings) and isinstance(new, BeamSettings)
    )
    own = search.dump() if is_alike else {}
    if is_listed and not language.phone_tokenizer:
        own["vocabulary"] = "closed"
    kept = {key: value for key, value in own.items() if key in new.dump()}
    return SearchSettings.parse(kept | changes | {"kind": kind}, ("search",))
