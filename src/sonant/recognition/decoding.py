"""Decoding: from a head's scores to timed words, with a search, LMs, a lexicon and hotwords.

The algorithms are in `sonant.search`. This module chooses and builds one from the model's stored
settings and the user's options, and turns its hypotheses into `Transcript`s.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sonant.lm.ngram import SPECIAL_WORDS
from sonant.model.heads.base import TextHead, TextHeadSettings
from sonant.model.heads.lm import NeuralLmFile
from sonant.model.model import Model
from sonant.recognition.transcript import Transcript, Word
from sonant.recognition.written_words import WrittenWords
from sonant.search.base import DecodedWord, GreedySettings, Hypothesis, Searcher, SearchSettings
from sonant.search.hotwords import Hotwords, read_hotwords, splice_hotwords
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Scorer
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, as_path_list, looks_like_model
from sonant.utils.settings import SettingError


class TranscriptDecoder:
    """Turns a batch of one head's scores into transcripts.

    Hotwords are found by further passes of the search, and spliced into the first pass's
    hypotheses, so that boosting changes no other word.
    """

    def __init__(
        self,
        search: SearchSettings,
        language: SearchLexicon,
        head_settings: TextHeadSettings,
        frame_seconds: float,
        hotwords: Sequence[str] = (),
    ) -> None:
        if search.is_greedy and language.phone_tokenizer:  # Only a search makes words of phones.
            language = language.without_lms()
            search = head_settings.resolve_search(search, language)
        self.search, self.language, self._frame_seconds = search, language, frame_seconds
        self.written_words = WrittenWords(language, hotwords)
        self._searcher = search.build(language)
        self._hotword_searchers: list[Searcher] = []
        if hotwords:
            boosted = replace(language, hotwords=hotwords, is_quiet=True)
            passes = head_settings.resolve_search(search, language).hotword_passes()
            self._hotword_searchers = [settings.build(boosted) for settings in passes]

    @classmethod
    def for_head(
        cls,
        model: Model,
        head: TextHead,
        search: SearchSettings,
        language: SearchLexicon,
        hotwords: Sequence[str] = (),
    ) -> Self:
        """Make a decoder for `head`, after checking that the model has what the search needs."""
        if reason := search.validate_for(model.search_heads(head), language):
            raise SettingError(("search",), reason)
        return cls(search, language, head.settings, head.frame_seconds, hotwords)

    @classmethod
    def greedy_tokens(cls, model: Model, head: TextHead) -> Self:
        """Make a greedy decoder that writes the head's own tokens, so that phones stay phones."""
        language = SearchLexicon(head.units.token_level(), model.settings.text)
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
        """Make the model's own decoder, changed by the options that `sonant.load` describes."""
        changes = {**(search or {}), **({} if beam is None else {"size": beam})}
        hotwords = read_hotwords(boost, encoding)
        language = load_language(model, head, lm, lexicon, encoding)
        if greedy:
            if changes or lm or (lexicon and not language.phone_tokenizer):
                raise SonantError(
                    "--greedy has no beam, LM or lexicon. Remove it or those options."
                )
            words = language.lexicon if lexicon else None
            language = replace(language.without_lms(), lexicon=words)
            return cls.for_head(model, head, GreedySettings(), language, hotwords)

        has_stored_search = _matches_main_head(model, head)
        settings = model.settings.search_for(head.name) if has_stored_search else GreedySettings()
        if "vocabulary" in settings.dump() and _lm_lacks_model_words(model, language):
            settings = settings.model_copy(update={"vocabulary": "open"})
        if changes or lm or lexicon:
            is_closed = bool(lexicon) and not language.phone_tokenizer
            settings = head.settings.resolve_search(settings, language)
            settings = _override_search(settings, changes, is_closed)
            roles = model.search_heads(head)
            unused = settings.unused_settings(roles, replace(language, hotwords=hotwords))
            for key in changes:
                if key in unused:
                    raise SettingError(("search", key), f"it would do nothing, as {unused[key]}")
            has_neural_lm = any(map(looks_like_model, as_path_list(lm)))
            if has_neural_lm and "neural_weight" not in settings.dump():
                raise SettingError(("search", "kind"), "it cannot use a neural LM. Choose rescore.")
        return cls.for_head(model, head, settings, language, hotwords)

    def __call__(self, scorer: Scorer, durations: Sequence[float]) -> list[Transcript]:
        """Decode a batch. `durations` has the length of each utterance, in seconds."""
        nbests = self._searcher(scorer)
        for hotword_searcher in self._hotword_searchers:
            nbests = [
                [splice_hotwords(hyp, boosted[0], self.language.tokenizer) for hyp in nbest]
                for nbest, boosted in zip(nbests, hotword_searcher(scorer), strict=True)
            ]
        return [self._to_transcript(*pair) for pair in zip(nbests, durations, strict=True)]

    def _to_transcript(self, nbest: list[Hypothesis], duration: float) -> Transcript:
        """Return the best hypothesis, with those whose text differs as its alternatives."""
        by_text: dict[str, Transcript] = {}
        for hyp in nbest:
            words = make_timed_words(self.written_words(hyp.words), self._frame_seconds, duration)
            transcript = Transcript(words, duration, score=round(hyp.score - nbest[0].score, 4))
            by_text.setdefault(transcript.text, transcript)
        best, *others = by_text.values()
        return replace(best, alternatives=tuple(others)) if others else best


def make_timed_words(
    words: Iterable[DecodedWord], frame_seconds: float, duration: float
) -> tuple[Word, ...]:
    """Give each word the time span of its tokens' frames, and their lowest probability."""
    timed = []
    for word in words:
        end = min(round(word.tokens[-1].end * frame_seconds, 3), duration)
        start = min(round(word.tokens[0].start * frame_seconds, 3), end)
        confidence = round(min(token.probability for token in word.tokens), 4)
        timed.append(Word(word.word, start, end, confidence))
    return tuple(timed)


def load_language(
    model: Model,
    head: TextHead,
    lm: StrPaths | None = None,
    lexicon: StrPath | None = None,
    encoding: str | None = None,
) -> SearchLexicon:
    """Return the n-gram LM, neural LMs and lexicon to decode with.

    Each is read from the files in `lm` and `lexicon`, or is the model's own if they name none.
    """
    tokenizer, policy = head.units, model.settings.text
    language = SearchLexicon(tokenizer, policy, is_quiet=not (lm or lexicon))
    if _matches_main_head(model, head):
        neural_lms = [net for net in model.neural_lms if net.units.tokens == tokenizer.tokens]
        language = replace(language, lm=model.lm, lexicon=model.lexicon, neural_lms=neural_lms)
    neural_paths = [path for path in as_path_list(lm) if looks_like_model(path)]
    arpa_paths = [path for path in as_path_list(lm) if not looks_like_model(path)]
    if neural_paths:
        neural_lms = [NeuralLmFile(path).load_for(head) for path in neural_paths]
        language = replace(language, neural_lms=neural_lms)
    if len(arpa_paths) > 1:
        raise SonantError("Only one n-gram LM can be used. Make one from all the texts.")
    if arpa_paths:
        from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

        language = replace(language, lm=load_arpa(Path(arpa_paths[0]).expanduser(), encoding))
    if lexicon:
        words = tokenizer.read_lexicon(Path(lexicon).expanduser(), policy, encoding)
        language = replace(language, lexicon=words)
    return language


def _matches_main_head(model: Model, head: TextHead) -> bool:
    """Return whether `head` writes the main head's text, which the stored LM and search are for."""
    main = model.text_head()
    is_same_transcript = head.spelling.transcript == main.spelling.transcript
    return is_same_transcript and head.units.scored_as == main.units.scored_as


def _lm_lacks_model_words(model: Model, language: SearchLexicon) -> bool:
    """Return whether the LM in `language` lacks words that the model's own LM has.

    Tuning may have shown that the model's vocabulary can be closed, but not that a smaller one can.
    """
    if not model.lm or language.lm is model.lm or language.lexicon or language.phone_tokenizer:
        return False
    return any(word not in language.lm_word_ids for word in model.lm.words[len(SPECIAL_WORDS) :])


def _override_search(
    search: SearchSettings, changes: dict[str, Any], close_vocabulary: bool
) -> SearchSettings:
    """Apply the user's changes. If they name another kind, settings that suit it carry over."""
    kind = changes.get("kind", search.kind)
    defaults = SearchSettings.parse({"kind": kind}, ("search",))
    values = search.dump() if search.shares_settings_with(defaults) else {}
    if close_vocabulary:
        values["vocabulary"] = "closed"
    kept = {key: value for key, value in values.items() if key in defaults.dump()}
    return SearchSettings.parse(kept | changes | {"kind": kind}, ("search",))
