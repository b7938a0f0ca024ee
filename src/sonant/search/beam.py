"""Beam search over a lexicon and an n-gram LM, for CTC and for ASG."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat

from sonant.parallel import map_threaded
from sonant.search.base import (
    Hypothesis,
    Role,
    Scorer,
    Search,
    Searcher,
    Spelt,
    as_written,
    emissions_of,
)
from sonant.search.emissions import Emissions, Token, Writing, ctc_writing
from sonant.search.language import Language

MAX_BEAM = 100_000
_LOWEST_SCORE = -1e20  # An impossible class stays finite, so that sums of it can be compared.
_TOKEN_SHARE = 0.6  # Of the threshold. A token that is further below a frame's best is not tried.
_UNPARSED = -1000.0  # For a token that `parse` has to leave out.
_NO_TRANSITIONS = np.zeros((0, 0), np.float32)


class WordSearch(Search):
    """Maximises the acoustic score, plus the weighted LM's in log10, plus the words' scores."""

    runs_networks: ClassVar[bool] = True
    """Whether it consults any, and so is dearer, and has something to tune with no n-gram LM."""

    size: int = Field(default=50, ge=1, le=MAX_BEAM)
    """How many paths are kept."""
    threshold: PositiveFloat = 14.0
    """Paths that fall this far below the best are dropped."""
    lm_weight: float = Field(default=1.2, ge=0, le=1000)
    """Of the n-gram LM."""
    word_score: float = Field(default=0.0, ge=-1000, le=1000)
    """For each word that the LM knows."""
    unknown_score: float = Field(default=0.0, ge=-1000, le=1000)
    """For each word that it does not."""
    spelling: Literal["uniform", "ngram"] = "uniform"
    """How the letters of a word that the LM lacks are scored: all alike, or by a character n-gram
    model that is learned from the LM's words."""
    vocabulary: Literal["open", "closed"] = "open"
    """Whether words that the LM lacks can be written."""
    smearing: Literal["max", "logadd", "none"] = "max"
    """How a word's beginning is scored from the words that it may become."""
    boost: NonNegativeFloat = Field(default=1.0, le=100)
    """For each letter or phone of a boosted phrase. No value lets it replace words unlike it."""
    nbest: int = Field(default=1, ge=1, le=MAX_BEAM)
    """How many transcripts are given."""

    def idle(self, roles: Collection[Role], language: Language) -> dict[str, str]:
        idle: dict[str, str] = {}
        if not language.lm:
            idle |= dict.fromkeys(("lm_weight", "word_score"), "there is no LM. Add --lm FILE.")
        if not (language.lm or language.lexicon or language.pronouncer):
            idle["vocabulary"] = "there is no vocabulary. Add --lm FILE or --lexicon FILE."
        if self.vocabulary == "closed" and not language.lexicon:
            idle["unknown_score"] = "the vocabulary is closed."
        if not language.lm:
            idle["spelling"] = idle["lm_weight"]
        elif self.vocabulary == "closed" or language.pronouncer:
            idle["spelling"] = "only listed words can be written."
        if not language.phrases:
            idle["boost"] = "there is no phrase. Add --boost PHRASE."
        if not language.neural:
            idle["neural_weight"] = "there is no neural LM. Add --lm FILE."
        if " " not in language.units.symbols:
            idle |= dict.fromkeys(("silence_score", "force_silence"), "no unit parts its words.")
        return idle


class Beam(WordSearch):
    """A frame at a time, over a CTC or ASG head's scores."""

    kind: str = "beam"
    runs_networks: ClassVar[bool] = False
    silence_score: float = Field(default=0.0, ge=-1000, le=1000)
    """For each frame of the unit that parts words."""
    prior_weight: float = Field(default=0.0, ge=0, le=2)
    """How far a CTC head's leaning towards common units is undone, since the LM has its own."""
    merge: Literal["max", "logadd"] = "max"
    """How paths with the same future are joined."""
    force_silence: bool = False
    """Whether the last word too must be followed by the unit that parts words."""

    def objection(self, roles: Collection[Role], language: Language) -> str | None:
        if not {"ctc", "other"} & set(roles):
            return f"the search '{self.kind}' needs a CTC or ASG head. Name one with --head."
        return None

    def idle(self, roles: Collection[Role], language: Language) -> dict[str, str]:
        idle = super().idle(roles, language)
        if "ctc" not in roles:
            idle["prior_weight"] = "it is for a CTC head."
        elif not language.lm:
            idle["prior_weight"] = idle["lm_weight"]
        return idle

    def prepare(self, language: Language) -> Searcher:
        return BeamSearcher(self, language)


class _Rules(NamedTuple):
    blank: int
    units: NDArray[np.int32]
    copies: NDArray[np.int32]
    may_double: bool
    start: int
    lm_weight: float
    threshold: float
    token_threshold: float
    slack: float
    """What a step may gain from words. A path that needs more to stay in the beam is not tried."""
    boost: float
    """The same inside a word,"""
    reach: float
    """and from transitions."""
    logadd: bool
    force_silence: bool
    distinct: bool


class _Workspace(NamedTuple):
    beam: NDArray[Any]
    next: NDArray[Any]
    tally: NDArray[Any]
    table: NDArray[np.int32]
    scores: NDArray[np.float64]
    tokens: NDArray[np.int64]
    heard: NDArray[np.float64]
    links: NDArray[Any]


class BeamSearcher:
    def __init__(self, settings: Beam, language: Language) -> None:
        from sonant.kernels import beam_loops  # Importing numba takes a while.

        self._loops, self._settings, self._language = beam_loops, settings, language
        self._trie = language.trie
        self._weighted, self._size = self._trie.weigh(settings), max(settings.size, settings.nbest)
        self._offsets = None
        if settings.prior_weight and language.lm:  # The blank is as common as the rest together.
            self._offsets = np.float32(
                -settings.prior_weight * np.append(self._trie.token_priors(), 0)
            )

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        return map_threaded(self.search, emissions_of(scorer))

    def search(self, emissions: Emissions) -> list[Hypothesis]:
        work = self._workspace(len(emissions.frames), emissions.frames.shape[1], self._size)
        found: dict[tuple[str, ...], Hypothesis] = {}
        for hypothesis in self._advance(emissions, work, ends=True):
            found.setdefault(tuple(one.word for one in hypothesis.words), hypothesis)
            if len(found) == self._settings.nbest:
                break
        return list(found.values())

    def follow(self) -> Callable[[Emissions], list[Spelt]]:
        """For an utterance that grows: from all its frames so far, the best path's words."""
        work: _Workspace | None = None

        def advance(emissions: Emissions) -> list[Spelt]:
            nonlocal work
            frames, classes = emissions.frames.shape
            work = work or self._workspace(frames, classes, self._size)
            if len(work.links) < frames * self._size:
                work = work._replace(links=np.resize(work.links, 2 * frames * self._size))
            return next(self._advance(emissions, work, ends=False)).words

        return advance

    def _advance(self, emissions: Emissions, work: _Workspace, ends: bool) -> Iterator[Hypothesis]:
        """The beam's paths, the best first."""
        loops, lm, writing = self._loops, self._trie.lm, emissions.writing
        frames, classes = _finite(emissions.frames), len(writing.units)
        is_ctc = emissions.transitions is None
        blank = classes - 1 if is_ctc else -1
        transitions = _NO_TRANSITIONS if is_ctc else _finite(emissions.transitions)
        shapes = writing.size, frames.shape[1], *(transitions.shape * (not is_ctc))
        if shapes != (len(self._language.units), *[classes] * (1 if is_ctc else 3)):
            raise ValueError(f"Emissions of shape {frames.shape} do not fit the units.")
        rules = self._rules(blank, writing, transitions)
        heard = frames + self._offsets if is_ctc and self._offsets is not None else frames
        count = loops.search(heard, transitions, self._weighted, lm.tables, rules, work, ends)
        steps = np.empty((len(frames) + 1, 6))
        for path in work.beam[(-work.beam["score"][:count]).argsort(kind="stable")]:
            first = loops.trace(frames, blank, work.links, int(path["link"]), steps)
            entry, stop = self._weighted.entries[path["node"] :][:2]
            if not ends and entry < stop and self._weighted.needs_gap[entry]:
                steps[-1, 5] = entry  # A whole word need not wait for the gap after it.
            yield Hypothesis(
                self._words(steps[first:], None if is_ctc else writing), float(path["score"])
            )

    def parse(self, ids: Sequence[int]) -> Hypothesis:
        """The best words for exactly these tokens, each of which starts at its place in `ids`."""
        frames = np.full((2 * len(ids) + 1, len(self._language.units) + 1), -np.inf, np.float32)
        frames[::2, -1], frames[1::2, -1], frames[range(1, len(frames), 2), ids] = 0, _UNPARSED, 0
        [(words, score)] = self.search(Emissions(frames))
        placed = ([one._replace(start=one.start // 2) for one in word.tokens] for word in words)
        return Hypothesis([w._replace(tokens=t) for w, t in zip(words, placed, strict=True)], score)

    def for_steps(self, size: int, threshold: float) -> tuple[Any, Any, _Rules, _Workspace]:
        """What compiled code needs to follow words in a search that goes a token at a time."""
        count = len(self._language.units)
        rules = self._rules(count, ctc_writing(count), _NO_TRANSITIONS)
        rules = rules._replace(threshold=threshold, distinct=True)
        return self._weighted, self._trie.lm.tables, rules, self._workspace(0, count + 1, size)

    def starting_paths(self, *shape: int) -> NDArray[Any]:
        """For such a search, paths that have written nothing."""
        paths = np.zeros(shape, self._loops.PATH)
        paths["state"], paths["token"] = self._trie.lm.start, -1
        return paths

    def _rules(self, blank: int, writing: Writing, transitions: NDArray[np.float32]) -> _Rules:
        own = self._settings
        boost = own.boost * bool(self._language.phrases)
        gain = max(own.word_score, own.unknown_score, 0) + boost
        reach = float(np.ptp(transitions) + np.abs(transitions).max()) if blank < 0 else 0.0
        return _Rules(
            *(blank, writing.units, writing.copies, writing.may_double),
            *(self._trie.lm.start, own.lm_weight, own.threshold),
            token_threshold=(1 if boost else _TOKEN_SHARE) * own.threshold + reach + boost,
            slack=gain + own.lm_weight + own.threshold / 20,
            boost=boost + own.threshold / 20,
            reach=reach,
            logadd=own.merge == "logadd",
            force_silence=own.force_silence,
            distinct=own.nbest > 1,
        )

    def _workspace(self, frames: int, classes: int, size: int) -> _Workspace:
        loops, room = self._loops, 2 * size + 8
        return _Workspace(
            beam=np.zeros(size, loops.PATH),
            next=np.zeros(room, loops.PATH),
            tally=np.zeros(1, loops.TALLY),
            table=np.zeros(2 << room.bit_length(), np.int32),
            scores=np.empty(room),
            tokens=np.empty(classes + 1, np.int64),
            heard=np.empty(classes),
            links=np.empty((frames + 1) * size, loops.LINK),
        )

    def _words(self, steps: NDArray[np.float64], writing: Writing | None) -> list[Spelt]:
        """From the rows that `trace` wrote."""
        ids, starts, ends, _, before, after = steps.clip(-2, 1e15).astype(int).T.tolist()
        tokens = list(map(Token, ids, starts, ends, np.exp(steps[:, 3].clip(max=0)).tolist()))
        places: Sequence[int] = range(len(tokens) + 1)  # Where each row's tokens begin.
        if writing:
            unpacked = list(writing.unpack([token for token in tokens if token.id >= 0]))
            places = np.searchsorted([row for row, _ in unpacked], places).tolist()
            tokens = [token for _, token in unpacked]
        symbols, is_written = self._language.units.symbols, not self._language.pronouncer
        words: list[Spelt] = []
        first = 0
        for row in np.flatnonzero((steps[:, 4:] != self._loops.NO_WORD).any(axis=1)).tolist():
            for index, stop in ((before[row], places[row]), (after[row], places[row + 1])):
                if index == self._loops.NO_WORD:
                    continue
                own = tokens[first:stop]
                is_joined = is_written and words and symbols[own[0].id][0] != " "
                while symbols[own[0].id] == " ":
                    own = own[1:]
                new = self._spelt(index, own, len(words))
                if is_joined and words[-1].phrase is None and new[0].phrase is None:
                    last = words.pop()  # A script without spaces is written without them.
                    new[0] = Spelt(last.word + new[0].word, [*last.tokens, *new[0].tokens])
                words, first = words + new, stop
        if is_written and self._settings.vocabulary == "open" and not self._settings.force_silence:
            words += as_written(
                self._language.units, [one for one in tokens[first:] if one.id >= 0]
            )
        return words

    def _spelt(self, index: int, tokens: list[Token], number: int) -> list[Spelt]:
        if index == self._loops.UNLISTED:
            return as_written(self._language.units, tokens)
        entry = self._trie.entries[index]
        if not entry.boosted:
            return [Spelt(entry.word, tokens)]
        if not entry.parts:
            return [one._replace(phrase=number) for one in as_written(self._language.units, tokens)]
        rest = iter(tokens)
        return [Spelt(word, list(itertools.islice(rest, n)), number) for word, n in entry.parts]


def _finite(scores: Any) -> NDArray[np.float32]:
    return np.ascontiguousarray(np.fmin(np.fmax(scores, _LOWEST_SCORE), -_LOWEST_SCORE), np.float32)
