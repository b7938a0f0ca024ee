"""Beam search over a lexicon and an n-gram LM, for CTC and for ASG.

What the searches that find whole sequences of tokens share: their settings, and making words.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat

from sonant.search.base import (
    DecodedWord,
    Hypothesis,
    OnlineSearcher,
    Searcher,
    SearchSettings,
    tokens_to_words,
)
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import (
    Emissions,
    FloatArray,
    FrameScores,
    OutputMap,
    Scorer,
    ScorerSet,
    SearchRole,
    SequenceScorer,
    Token,
    TransducerScorer,
    ctc_output_map,
    get_emissions,
)
from sonant.utils.parallel import thread_map
from sonant.utils.settings import RawConfig

MAX_BEAM_SIZE = 100_000
_LOWEST_SCORE = -1e20  # An impossible class stays finite, so that sums of it can be compared.
_TOKEN_THRESHOLD_RATIO = (
    0.6  # Of the threshold. A token that is further below a frame's best is not tried.
)
_UNPARSED_SCORE = -1000.0  # For a token that `parse` has to leave out.
_NO_TRANSITIONS = np.zeros((0, 0), np.float32)
# A strong boost fills the beam with false starts of hotwords, which crowd out the true ones. So a
# pass with at most this boost comes first.
_MODERATE_BOOST = 4.0

# Tuning starts from the defaults of these settings, whatever an earlier tuning chose.
_RETUNED_KEYS = {"lm_weight", "prior_weight", "size", "threshold", "word_score", "unknown_score"}
# The frame-synchronous search starts with more weight on the LM than the default, since a CTC or
# ASG head has learned less about words than a decoder has.
_INITIAL_LM_WEIGHT, _INITIAL_PRIOR_WEIGHT = 1.6, 0.3
LM_TUNING_STEPS: tuple[Mapping[str, float], ...] = (
    {"lm_weight": 0.4, "word_score": 1.0, "unknown_score": 1.0},  # Offsets each word's higher cost.
    {"word_score": 1.0, "unknown_score": 1.0},
    {"unknown_score": 2.0},
    {"lm_weight": 0.4},
)
_DESCRIBED_WEIGHTS = ("ctc", "attention", "backward", "neural", "lm", "prior")


class WordSearchSettings(SearchSettings):
    """Maximises the acoustic score, plus the weighted LM's in log10, plus the words' scores."""

    size: int = Field(default=50, ge=1, le=MAX_BEAM_SIZE)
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
    nbest: int = Field(default=1, ge=1, le=MAX_BEAM_SIZE)
    """How many transcripts are given."""

    def unused_settings(
        self, roles: Collection[SearchRole], language: SearchLexicon
    ) -> dict[str, str]:
        idle: dict[str, str] = {}
        if not language.lm:
            idle |= dict.fromkeys(("lm_weight", "word_score"), "there is no LM. Add --lm FILE.")
        if not (language.lm or language.lexicon or language.phone_tokenizer):
            idle["vocabulary"] = "there is no vocabulary. Add --lm FILE or --lexicon FILE."
        if self.vocabulary == "closed" and not language.lexicon:
            idle["unknown_score"] = "the vocabulary is closed."
        if not language.lm:
            idle["spelling"] = idle["lm_weight"]
        elif self.vocabulary == "closed" or language.phone_tokenizer:
            idle["spelling"] = "only listed words can be written."
        if not language.hotwords:
            idle["boost"] = "there is no phrase. Add --boost PHRASE."
        if not language.neural_lms:
            idle["neural_weight"] = "there is no neural LM. Add --lm FILE."
        if " " not in language.tokenizer.tokens:
            idle |= dict.fromkeys(("silence_score", "force_silence"), "no unit parts its words.")
        return idle

    def can_use_lm(self, scorer: Scorer) -> bool:
        main = ScorerSet.wrap(scorer).main
        return isinstance(main, FrameScores | SequenceScorer | TransducerScorer)

    def hotword_passes(self) -> list[Self]:
        boosts = sorted({min(self.boost, _MODERATE_BOOST), self.boost})
        return [self.model_copy(update={"nbest": 1, "boost": boost}) for boost in boosts]

    @property
    def relative_cost(self) -> float:
        return self.size

    @property
    def oov_penalty(self) -> float:
        return self.word_score - self.unknown_score

    def tuning_start(
        self, roles: Collection[SearchRole], language: SearchLexicon, vocabulary: str
    ) -> Self:
        kept = self.model_dump(exclude=_RETUNED_KEYS)
        return self.parse(kept | {"vocabulary": vocabulary, "spelling": "ngram"})

    def wider_beams(self) -> list[RawConfig]:
        return [
            {"size": 3 * self.size, "threshold": self.threshold + 4},
            {"size": 10 * self.size, "threshold": self.threshold + 8},
        ]

    def scaled_lm_weights(self, factor: float) -> RawConfig:
        weights = self.model_dump(include={"lm_weight", "prior_weight", "neural_weight"})
        return {key: round(factor * weight, 2) for key, weight in weights.items()}

    def describe(self, unused: Collection[str] = ()) -> str:
        values = self.model_dump(exclude=set(unused))
        keys = [*(f"{name}_weight" for name in _DESCRIBED_WEIGHTS), "word_score", "unknown_score"]
        parts = [f"{key} {values[key]:g}" for key in keys if key in values]
        if "vocabulary" in values:
            parts.append(f"{self.vocabulary} vocabulary")
        return ", ".join([f"{self.kind} {self.size}", *parts])


class BeamSettings(WordSearchSettings):
    """A frame at a time, over a CTC or ASG head's scores."""

    kind: str = "beam"
    uses_networks: ClassVar[bool] = False
    tuning_steps = (
        {"prior_weight": 0.25, "lm_weight": 0.3},  # One favours more tokens, and the other fewer.
        *LM_TUNING_STEPS,
        {"prior_weight": 0.15},
    )

    silence_score: float = Field(default=0.0, ge=-1000, le=1000)
    """For each frame of the unit that parts words."""
    prior_weight: float = Field(default=0.0, ge=0, le=2)
    """How far a CTC head's leaning towards common units is undone, since the LM has its own."""
    merge: Literal["max", "logadd"] = "max"
    """How paths with the same future are joined."""
    force_silence: bool = False
    """Whether the last word too must be followed by the unit that parts words."""

    def validate_for(self, roles: Collection[SearchRole], language: SearchLexicon) -> str | None:
        if not {"ctc", "other"} & set(roles):
            return f"the search '{self.kind}' needs a CTC or ASG head. Name one with --head."
        return None

    def unused_settings(
        self, roles: Collection[SearchRole], language: SearchLexicon
    ) -> dict[str, str]:
        idle = super().unused_settings(roles, language)
        if "ctc" not in roles:
            idle["prior_weight"] = "it is for a CTC head."
        elif not language.lm:
            idle["prior_weight"] = idle["lm_weight"]
        return idle

    def build(self, language: SearchLexicon) -> Searcher:
        return BeamSearcher(self, language)

    def build_online(self, language: SearchLexicon) -> Callable[[], OnlineSearcher]:
        return BeamSearcher(self, language).online_decoder

    def adapted_to(self, language: SearchLexicon) -> SearchSettings:
        if language.neural_lms and not self.uses_networks:
            return SearchSettings.parse(self.dump() | {"kind": "rescore"})
        return self

    def shares_settings_with(self, other: SearchSettings) -> bool:
        return isinstance(other, BeamSettings)

    def tuning_start(
        self, roles: Collection[SearchRole], language: SearchLexicon, vocabulary: str
    ) -> Self:
        weights = {"lm_weight": _INITIAL_LM_WEIGHT}
        if "prior_weight" not in self.unused_settings(roles, language):
            weights["prior_weight"] = _INITIAL_PRIOR_WEIGHT
        return super().tuning_start(roles, language, vocabulary).model_copy(update=weights)


class _BeamParams(NamedTuple):
    blank: int
    token_ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    may_double: bool
    start: int
    lm_weight: float
    threshold: float
    token_threshold: float
    slack: float
    """What a step may gain from words. A path that needs more to stay in the beam is not tried."""
    boost: float
    """The same inside a word,"""
    transition_slack: float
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
    frame_scores: NDArray[np.float64]
    links: NDArray[Any]


class BeamSearcher:
    def __init__(self, settings: BeamSettings, language: SearchLexicon) -> None:
        from sonant.kernels import beam_search  # Importing numba takes a while.

        self._loops, self._settings, self._language = beam_search, settings, language
        self._trie = language.trie
        self._weighted_trie, self._size = (
            self._trie.apply_weights(settings),
            max(settings.size, settings.nbest),
        )
        self._prior_offsets = None
        if settings.prior_weight and language.lm:  # The blank is as common as the rest together.
            self._prior_offsets = np.float32(
                -settings.prior_weight * np.append(self._trie.token_priors(), 0)
            )

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        return thread_map(self.search, get_emissions(scorer))

    def search(self, emissions: Emissions) -> list[Hypothesis]:
        work = self._make_workspace(len(emissions.frames), emissions.frames.shape[1], self._size)
        found: dict[tuple[str, ...], Hypothesis] = {}
        for hypothesis in self._advance(emissions, work, ends=True):
            found.setdefault(tuple(one.word for one in hypothesis.words), hypothesis)
            if len(found) == self._settings.nbest:
                break
        return list(found.values())

    def online_decoder(self) -> Callable[[Emissions], list[DecodedWord]]:
        """For an utterance that grows: from all its frames so far, the best path's words."""
        work: _Workspace | None = None

        def advance(emissions: Emissions) -> list[DecodedWord]:
            nonlocal work
            frames, classes = emissions.frames.shape
            work = work or self._make_workspace(frames, classes, self._size)
            if len(work.links) < frames * self._size:
                work = work._replace(links=np.resize(work.links, 2 * frames * self._size))
            return next(self._advance(emissions, work, ends=False)).words

        return advance

    def _advance(self, emissions: Emissions, work: _Workspace, ends: bool) -> Iterator[Hypothesis]:
        """The beam's paths, the best first."""
        loops, lm, writing = self._loops, self._trie.lm, emissions.output_map
        frames, classes = _clamp_finite(emissions.frames), len(writing.token_ids)
        is_ctc = emissions.transitions is None
        blank = classes - 1 if is_ctc else -1
        transitions = _NO_TRANSITIONS if is_ctc else _clamp_finite(emissions.transitions)
        shapes = writing.vocab_size, frames.shape[1], *(transitions.shape * (not is_ctc))
        if shapes != (len(self._language.tokenizer), *[classes] * (1 if is_ctc else 3)):
            raise ValueError(f"Emissions of shape {frames.shape} do not fit the units.")
        rules = self._make_params(blank, writing, transitions)
        heard = (
            frames + self._prior_offsets if is_ctc and self._prior_offsets is not None else frames
        )
        count = loops.search(heard, transitions, self._weighted_trie, lm.tables, rules, work, ends)
        steps = np.empty((len(frames) + 1, 6))
        for path in work.beam[(-work.beam["score"][:count]).argsort(kind="stable")]:
            first = loops.trace(frames, blank, work.links, int(path["link"]), steps)
            entry, stop = self._weighted_trie.entries[path["node"] :][:2]
            if not ends and entry < stop and self._weighted_trie.needs_space[entry]:
                steps[-1, 5] = entry  # A whole word need not wait for the gap after it.
            yield Hypothesis(
                self._trace_to_words(steps[first:], None if is_ctc else writing),
                float(path["score"]),
            )

    def parse(self, ids: Sequence[int]) -> Hypothesis:
        """The best words for exactly these tokens, each of which starts at its place in `ids`."""
        frames = np.full((2 * len(ids) + 1, len(self._language.tokenizer) + 1), -np.inf, np.float32)
        frames[::2, -1], frames[1::2, -1], frames[range(1, len(frames), 2), ids] = (
            0,
            _UNPARSED_SCORE,
            0,
        )
        [(words, score)] = self.search(Emissions(frames))
        placed = ([one._replace(start=one.start // 2) for one in word.tokens] for word in words)
        return Hypothesis([w._replace(tokens=t) for w, t in zip(words, placed, strict=True)], score)

    def kernel_args(self, size: int, threshold: float) -> tuple[Any, Any, _BeamParams, _Workspace]:
        """What compiled code needs to follow words in a search that goes a token at a time."""
        count = len(self._language.tokenizer)
        rules = self._make_params(count, ctc_output_map(count), _NO_TRANSITIONS)
        rules = rules._replace(threshold=threshold, distinct=True)
        return (
            self._weighted_trie,
            self._trie.lm.tables,
            rules,
            self._make_workspace(0, count + 1, size),
        )

    def initial_paths(self, *shape: int) -> NDArray[Any]:
        """For such a search, paths that have written nothing."""
        paths = np.zeros(shape, self._loops.PATH)
        paths["state"], paths["token"] = self._trie.lm.start_state, -1
        return paths

    def _make_params(
        self, blank: int, writing: OutputMap, transitions: NDArray[np.float32]
    ) -> _BeamParams:
        own = self._settings
        boost = own.boost * bool(self._language.hotwords)
        gain = max(own.word_score, own.unknown_score, 0) + boost
        reach = float(np.ptp(transitions) + np.abs(transitions).max()) if blank < 0 else 0.0
        return _BeamParams(
            *(blank, writing.token_ids, writing.repeats, writing.may_double),
            *(self._trie.lm.start_state, own.lm_weight, own.threshold),
            token_threshold=(1 if boost else _TOKEN_THRESHOLD_RATIO) * own.threshold
            + reach
            + boost,
            slack=gain + own.lm_weight + own.threshold / 20,
            boost=boost + own.threshold / 20,
            transition_slack=reach,
            logadd=own.merge == "logadd",
            force_silence=own.force_silence,
            distinct=own.nbest > 1,
        )

    def _make_workspace(self, frames: int, classes: int, size: int) -> _Workspace:
        loops, room = self._loops, 2 * size + 8
        return _Workspace(
            beam=np.zeros(size, loops.PATH),
            next=np.zeros(room, loops.PATH),
            tally=np.zeros(1, loops.TALLY),
            table=np.zeros(2 << room.bit_length(), np.int32),
            scores=np.empty(room),
            tokens=np.empty(classes + 1, np.int64),
            frame_scores=np.empty(classes),
            links=np.empty((frames + 1) * size, loops.LINK),
        )

    def _trace_to_words(
        self, steps: NDArray[np.float64], writing: OutputMap | None
    ) -> list[DecodedWord]:
        """From the rows that `trace` wrote."""
        ids, starts, ends, _, before, after = steps.clip(-2, 1e15).astype(int).T.tolist()
        tokens = list(map(Token, ids, starts, ends, np.exp(steps[:, 3].clip(max=0)).tolist()))
        places: Sequence[int] = range(len(tokens) + 1)  # Where each row's tokens begin.
        if writing:
            unpacked = list(writing.unpack([token for token in tokens if token.id >= 0]))
            places = np.searchsorted([row for row, _ in unpacked], places).tolist()
            tokens = [token for _, token in unpacked]
        symbols, is_written = self._language.tokenizer.tokens, not self._language.phone_tokenizer
        words: list[DecodedWord] = []
        first = 0
        for row in np.flatnonzero((steps[:, 4:] != self._loops.NO_WORD).any(axis=1)).tolist():
            for index, stop in ((before[row], places[row]), (after[row], places[row + 1])):
                if index == self._loops.NO_WORD:
                    continue
                own = tokens[first:stop]
                is_joined = is_written and words and symbols[own[0].id][0] != " "
                while symbols[own[0].id] == " ":
                    own = own[1:]
                new = self._entry_words(index, own, len(words))
                if is_joined and words[-1].hotword is None and new[0].hotword is None:
                    last = words.pop()  # A script without spaces is written without them.
                    new[0] = DecodedWord(last.word + new[0].word, [*last.tokens, *new[0].tokens])
                words, first = words + new, stop
        if is_written and self._settings.vocabulary == "open" and not self._settings.force_silence:
            words += tokens_to_words(
                self._language.tokenizer, [one for one in tokens[first:] if one.id >= 0]
            )
        return words

    def _entry_words(self, index: int, tokens: list[Token], number: int) -> list[DecodedWord]:
        if index == self._loops.UNLISTED:
            return tokens_to_words(self._language.tokenizer, tokens)
        entry = self._trie.entries[index]
        if not entry.hotword_ids:
            return [DecodedWord(entry.word, tokens)]
        if not entry.parts:
            return [
                one._replace(hotword=number)
                for one in tokens_to_words(self._language.tokenizer, tokens)
            ]
        rest = iter(tokens)
        return [
            DecodedWord(word, list(itertools.islice(rest, n)), number) for word, n in entry.parts
        ]


def _clamp_finite(scores: Any) -> NDArray[np.float32]:
    return np.ascontiguousarray(np.fmin(np.fmax(scores, _LOWEST_SCORE), -_LOWEST_SCORE), np.float32)


MAX_TOKEN_BEAM_SIZE = 1000
_PARSER_SETTINGS = {"size": 20, "threshold": 100.0, "nbest": 1}


class TokenSearchSettings(WordSearchSettings):
    """For a head that knows something of the words already."""

    tuning_steps = ({"neural_weight": 0.2}, *LM_TUNING_STEPS)

    size: int = Field(default=10, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    nbest: int = Field(default=1, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    lm_weight: float = Field(default=0.6, ge=0, le=1000)
    neural_weight: float = Field(default=0.3, ge=0, le=1000)
    """For each neural LM."""
    token_score: float = Field(default=0.0, ge=-1000, le=1000)
    """Added for each token."""


class WordParser:
    def __init__(self, settings: TokenSearchSettings, language: SearchLexicon) -> None:
        shared = settings.model_dump(include=WordSearchSettings.model_fields.keys() - {"kind"})
        self.searcher, self._nbest = (
            BeamSearcher(BeamSettings.parse(shared | _PARSER_SETTINGS), language),
            settings.nbest,
        )

    def nbest(
        self,
        sequences: Sequence[Sequence[int]],
        scores: FloatArray,
        timed: Callable[[int], Sequence[Token]],
        length_power: float = 0.0,
    ) -> list[Hypothesis]:
        """One utterance's best distinct texts, once the words' scores are added to `scores`.
        `timed` gives the tokens of the sequence at a place."""
        parsed = [self.searcher.parse(ids) for ids in sequences]
        totals = scores + [one.score for one in parsed]
        totals /= np.array([len(ids) + 1 for ids in sequences]) ** length_power
        best: dict[tuple[str, ...], Hypothesis] = {}
        for at in (-totals).argsort(kind="stable").tolist():
            text = tuple(one.word for one in parsed[at].words)
            if text not in best and len(best) < self._nbest:
                tokens = timed(at)
                words = [
                    one._replace(tokens=[tokens[token.start] for token in one.tokens])
                    for one in parsed[at].words
                ]
                best[text] = Hypothesis(words, float(totals[at]))
        return list(best.values())
