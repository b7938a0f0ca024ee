"""From a head's scores to timed words, with the search, LM and lexicon that were asked for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sonant.errors import SonantError
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.recognition.transcript import Transcript, Word
from sonant.search.base import Greedy, Hypothesis, Scorer, Search
from sonant.search.beam import Beam
from sonant.search.boosting import splice
from sonant.search.emissions import Token
from sonant.search.language import Language
from sonant.settings import SettingError

Location = str | os.PathLike[str]


class Decoder:
    def __init__(
        self, search: Search, language: Language, frame_seconds: float, phrases: Sequence[str] = ()
    ) -> None:
        self._frame_seconds = frame_seconds
        if isinstance(search, Greedy) and language.pronouncer:  # Phones need a search to be words.
            search, language = Beam(), replace(language, lm=None)
        self._search, self._boosted_search = search.prepare(language), None
        if phrases:
            beam = search.model_copy(update={"nbest": 1}) if isinstance(search, Beam) else Beam()
            self._boosted_search = beam.prepare(replace(language, phrases=phrases, is_quiet=True))

    @classmethod
    def of(
        cls,
        model: Model,
        head: TextHead,
        *,
        greedy: bool = False,
        beam: int | None = None,
        lm: Location | None = None,
        lexicon: Location | None = None,
        boost: Sequence[str] = (),
        search: Mapping[str, Any] | None = None,
    ) -> Self:
        """The model's own decoder, changed as `sonant.load` describes."""
        changes = {**(search or {}), **({} if beam is None else {"size": beam})}
        phrases = [boost] if isinstance(boost, str) else list(boost)
        language = language_of(model, head, lm, lexicon)
        if greedy:
            if changes or lm or (lexicon and not language.pronouncer):
                raise SonantError("--greedy has no beam, LM or lexicon. Leave out it, or those.")
            language = replace(language, lm=None, lexicon=language.lexicon if lexicon else None)
        chosen = (
            Greedy()
            if greedy or not _shares_language(model, head)
            else model.settings.decode.search
        )
        if changes or (not greedy and (lm or lexicon)):
            chosen = _changed(chosen, changes, language, bool(lexicon), bool(phrases))
        return cls(chosen, language, model.frame_seconds(head), phrases)

    def __call__(self, scorer: Scorer, durations: Sequence[float]) -> list[Transcript]:
        found = self._search(scorer)
        if self._boosted_search:
            pairs = zip(found, self._boosted_search(scorer), strict=True)
            found = [[splice(one, boosted[0]) for one in plain] for plain, boosted in pairs]
        return [self._transcript(*pair) for pair in zip(found, durations, strict=True)]

    def _transcript(self, hypotheses: list[Hypothesis], duration: float) -> Transcript:
        by_text: dict[str, Transcript] = {}
        for words, score in hypotheses:
            timed = (timed_word(w.word, w.tokens, self._frame_seconds, duration) for w in words)
            one = Transcript(tuple(timed), duration, score=round(score - hypotheses[0].score, 4))
            by_text.setdefault(one.text, one)
        best, *others = by_text.values()
        return replace(best, alternatives=tuple(others)) if others else best


def timed_word(word: str, tokens: Sequence[Token], frame_seconds: float, duration: float) -> Word:
    end = min(round(tokens[-1].end * frame_seconds, 3), duration)
    start = min(round(tokens[0].start * frame_seconds, 3), end)
    return Word(word, start, end, round(min(token.probability for token in tokens), 4))


def language_of(
    model: Model, head: TextHead, lm: Location | None = None, lexicon: Location | None = None
) -> Language:
    """With the model's own LM and lexicon, where no file is named for them."""
    language = Language(head.units, model.settings.text, is_quiet=not (lm or lexicon))
    if _shares_language(model, head):
        language = replace(language, lm=model.lm, lexicon=model.lexicon)
    if lm:
        from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

        language = replace(language, lm=load_arpa(Path(lm).expanduser()))
    if lexicon:
        words = head.units.read_lexicon(Path(lexicon).expanduser(), model.settings.text)
        language = replace(language, lexicon=words)
    return language


def _shares_language(model: Model, head: TextHead) -> bool:
    """Whether it writes what the main head does, for which the model's LM and search are."""
    main = model.text_head()
    return (head.spelling.transcript, head.units.scored_as) == (
        main.spelling.transcript,
        main.units.scored_as,
    )


def _changed(
    search: Search, changes: dict[str, Any], language: Language, is_listed: bool, is_boosted: bool
) -> Beam:
    usual = search.dump() if isinstance(search, Beam) else {}
    if is_listed and not language.pronouncer:
        usual["vocabulary"] = "closed"
    beam = Beam.parse(usual | changes, ("search",))
    has_words = language.lm or language.lexicon or language.pronouncer
    for key, is_used, cure in (
        ("lm_weight", language.lm, "there is no LM. Add --lm FILE."),
        ("word_score", language.lm, "there is no LM. Add --lm FILE."),
        ("vocabulary", has_words, "there is no vocabulary. Add --lm FILE or --lexicon FILE."),
        (
            "unknown_score",
            beam.vocabulary == "open" or language.lexicon,
            "the vocabulary is closed.",
        ),
        ("boost", is_boosted, "there is no phrase. Add --boost PHRASE."),
        ("silence_score", " " in language.units.symbols, "no unit parts this model's words."),
        ("force_silence", " " in language.units.symbols, "no unit parts this model's words."),
    ):
        if key in changes and not is_used:
            raise SettingError(("search", key), f"it would do nothing, as {cure}")
    return beam
