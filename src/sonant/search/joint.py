"""CTC's probabilities of prefixes and of whole sequences, laid out for `kernels.prefix_loops`.

Beam search a token at a time, over a whole batch: decoders, neural LMs, CTC and the words.

Forward-backward search: joining the start of one direction's hypothesis to the end of the
other's, since each is surest where it began (Mimura et al., 2018).

Joint CTC/attention beam search (Watanabe et al., 2017).
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sonant.search.base import Hypothesis, SearchSettings
from sonant.search.beam import (
    LM_TUNING_STEPS,
    BeamSearcher,
    BeamSettings,
    TokenSearchSettings,
    WordParser,
)
from sonant.search.forced_alignment import align_tokens
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import (
    IMPOSSIBLE_SCORE,
    MAX_TOKENS_PER_SECOND,
    Emissions,
    FloatArray,
    IntArray,
    Scorer,
    ScorerSet,
    SearchRole,
    SequenceScorer,
    Token,
    add_weighted_scores,
    tokens_from_attention,
)


class CtcPrefixState(NamedTuple):
    """Of a batch's beams. With no weight, it holds nothing."""

    weight: float
    probs: NDArray[np.float32]  # (B, V + 1, T) probabilities
    lengths: IntArray  # (B,)
    states: FloatArray  # (2, B, size, 2, T + 1), before and after a step by turns


def init_ctc_prefixes(
    weight: float, emissions: Sequence[Emissions], decoder: SequenceScorer, size: int
) -> CtcPrefixState:
    """Each utterance has the empty prefix, and is heard in the decoder's direction."""
    from sonant.kernels.beam_search import ctc_prefix_init  # Importing numba takes a while.

    frames, emissions = decoder.lengths, emissions if weight else ()
    length = frames.max() if emissions else 0
    heard = np.zeros((len(frames), decoder.eos_id + 1, length), np.float32)
    states = np.empty((2, len(frames), size, 2, length + 1))
    for row, one in enumerate(emissions):
        heard[row, :, : frames[row]] = _to_probs(one.frames[:: -1 if decoder.is_backward else 1])
        ctc_prefix_init(heard[row, -1], frames[row], states[0, row, 0])
    return CtcPrefixState(float(weight * bool(emissions)), heard, frames, states)


def ctc_sequence_scores(emissions: Emissions, sequences: Sequence[Sequence[int]]) -> FloatArray:
    """The log-probability of each, over all its paths."""
    from sonant.kernels import beam_search as loops

    heard, frames = _to_probs(emissions.frames), len(emissions.frames)
    states, totals = np.empty((2, 2, frames + 1)), np.zeros(len(sequences))
    for at, ids in enumerate(sequences):
        loops.ctc_prefix_init(heard[-1], frames, states[0])
        for turn, (last, token) in enumerate(itertools.pairwise([-1, *ids])):
            state, new = states[turn & 1], states[~turn & 1]
            gained = loops.ctc_prefix_extend(
                state, heard[token], heard[-1], frames, token == last, new
            )
            totals[at] += math.log(gained) if gained > 0 else IMPOSSIBLE_SCORE
        totals[at] += math.log(loops.ctc_prefix_final(states[len(ids) & 1], frames))
    return totals


def _to_probs(log_probs: NDArray[np.float32]) -> NDArray[np.float32]:  # (T, V + 1) → (V + 1, T)
    from sonant.kernels.beam_search import MIN_LOG_PROB

    return np.exp(np.fmax(log_probs.T, MIN_LOG_PROB), order="C", dtype=np.float32)


TokenTrace = NDArray[np.float64]
"""A row for each token: its id, the attention's peak, the decoder's probability, and its score."""
TOKEN, PEAK, PROBABILITY, SCORE = range(4)

_MIN_PRE_BEAM = 32  # Of a path's next tokens. A lexicon may rule out most of the likeliest.
_WEAK_DECODER_WER = 50.0  # Above this greedy WER, the attention decoder has learned little.


class TokenHypothesis(NamedTuple):
    trace: TokenTrace
    """In the order written, without the end."""
    score: float
    """With that of the end, and without that of the words."""

    @property
    def ids(self) -> list[int]:
        return [int(token) for token in self.trace[:, TOKEN]]


class _BatchBeams(NamedTuple):
    paths: NDArray[Any]  # (B, size)
    gains: NDArray[np.float64]  # (B, size), what each path's last token scored
    counts: IntArray  # (B,) how many paths there are,
    num_active: IntArray  # (B,) and how many of them have not ended.
    floors: NDArray[np.float64]  # (B,) the least score worth keeping
    max_lengths: IntArray  # (B,)
    last: IntArray  # (size,) room for the parents' tokens


class LabelSyncBeamSearch:
    """One search of one batch. Below, A utterances are still going, with K paths each at most."""

    def __init__(
        self,
        settings: "JointSettings",
        words: BeamSearcher,
        decoder: SequenceScorer,
        lms: Sequence[SequenceScorer],
        emissions: Sequence[Emissions],
    ) -> None:
        count, size = len(decoder.lengths), max(settings.size, settings.nbest)
        self._settings, self._size, self._eos_id = settings, size, decoder.eos_id
        self._step, self._lm_steps = decoder.make_step_fn(), [lm.make_step_fn() for lm in lms]
        self._ctc = init_ctc_prefixes(settings.ctc_weight, emissions, decoder, size)
        self._kernel_args = words.kernel_args(size, settings.threshold)
        self._min_lengths = settings.min_rate * decoder.seconds
        self._beams = _BatchBeams(
            paths=words.initial_paths(count, size),
            gains=np.zeros((count, size)),
            counts=np.ones(count, np.int64),
            num_active=np.ones(count, np.int64),
            floors=np.full(count, -np.inf),
            max_lengths=decoder.max_lengths(settings.max_rate),
            last=np.zeros(size, np.int64),
        )
        self._ended = [list[TokenHypothesis]() for _ in range(count)]
        self._best_scores = np.full(
            count, -np.inf
        )  # Of the paths that have ended, as they are ranked.

    def run(self) -> list[list[TokenHypothesis]]:
        """For each utterance, one hypothesis or more, in no order."""
        from sonant.kernels.beam_search import label_sync_step  # Importing numba takes a while.

        beams, count = self._beams, len(self._ended)
        going = owners = np.arange(count)
        parents, tokens = np.zeros((count, 1), np.int64), np.full((count, 1), self._eos_id)
        trails = np.zeros((count, 1, 0, 4))  # (A, K, tokens so far, 4)
        while len(owners):
            length, (log_probs, peaks) = trails.shape[2], self._step(going, parents, tokens)
            log_probs = np.fmax(log_probs, IMPOSSIBLE_SCORE)
            others = self._length_scores(log_probs, length < self._min_lengths[owners, None])
            for step in self._lm_steps:
                others += self._settings.neural_weight * step(going, parents, tokens).log_probs
            candidates = _pre_beam(log_probs + others, self._size)
            scores = others + (1 - self._ctc.weight) * log_probs
            label_sync_step(
                length, owners, scores, candidates, trails, self._ctc, beams, self._kernel_args
            )

            parents, tokens = self._backpointers(owners)
            rows = np.arange(len(owners))[:, None]
            sureness, gains = np.exp(log_probs[rows, parents, tokens]), beams.gains[owners]
            added = [tokens, peaks[rows, parents, 0], sureness, gains[:, : tokens.shape[1]]]
            trails = np.concatenate([trails[rows, parents], np.stack(added, 2)[:, :, None]], 2)
            self._collect_ended(owners, trails)

            going = np.flatnonzero(beams.num_active[owners])
            owners = owners[going]
            kept = going, slice(beams.num_active[owners].max(initial=0))
            parents, tokens, trails = parents[kept], tokens[kept], trails[kept].copy()
        return self._ended

    def _length_scores(
        self, log_probs: NDArray[np.float32], is_early: NDArray[np.bool_]
    ) -> FloatArray:
        """The score of each token (A, K, V + 1) from the controls of the length."""
        settings, scores = (
            self._settings,
            np.full(log_probs.shape, self._settings.token_score, float),
        )
        if settings.end_threshold:
            rival = log_probs[..., :-1].max(axis=2)
            is_early = is_early | (log_probs[..., -1] < settings.end_threshold * rival)
        scores[..., -1] = IMPOSSIBLE_SCORE * is_early
        return scores

    def _backpointers(self, owners: IntArray) -> tuple[IntArray, IntArray]:
        """The parent and the token (A, K) of each new path, and harmless ones past the last."""
        counts = self._beams.counts[owners]
        paths = self._beams.paths[owners, : max(counts.max(), 1)]
        is_path = np.arange(paths.shape[1]) < counts[:, None]
        tokens = np.where(is_path & (paths["token"] >= 0), paths["token"], self._eos_id)
        return (paths["link"] * is_path).astype(np.int64), tokens.astype(np.int64)

    def _collect_ended(self, owners: IntArray, trails: FloatArray) -> None:
        """Keep the paths that have just ended, and raise the floor for those that have not."""
        from sonant.kernels.beam_search import count_looping_tokens

        beams, length, power = self._beams, trails.shape[2], self._settings.length_power
        for row, own in zip(owners.tolist(), trails, strict=True):
            for place in range(beams.num_active[row], beams.counts[row]):
                kept = (
                    length
                    - 1
                    - (0 if self._ctc.weight else count_looping_tokens(own[place], length - 1))
                )
                self._ended[row].append(
                    TokenHypothesis(own[place, :kept].copy(), own[place, :, SCORE].sum())
                )
                ranked = beams.paths["score"][row, place] / length**power
                self._best_scores[row] = max(self._best_scores[row], ranked)
            if not (
                beams.num_active[row] or self._ended[row]
            ):  # A closed vocabulary left no way on.
                self._ended[row].append(TokenHypothesis(own[0, :-1], 0.0))
        beams.floors[:] = self._best_scores * (length + 1) ** power - self._settings.threshold


def _pre_beam(scores: NDArray[np.float64], size: int) -> IntArray:
    """Each path's likeliest tokens, the best first, since those raise the cutoff."""
    tried = max(3 * size // 2, _MIN_PRE_BEAM)
    if scores.shape[2] <= 2 * tried:
        return (-scores).argsort(axis=2)
    best = (-scores).argpartition(tried, axis=2)[..., :tried]
    return np.take_along_axis(best, (-np.take_along_axis(scores, best, 2)).argsort(axis=2), 2)


def splice_directions(
    forward: Sequence[TokenHypothesis], backward: Sequence[TokenHypothesis]
) -> Iterator[TokenHypothesis]:
    """Both are in reading order. They meet at a token that they share, if the forward decoder
    heard it between where the backward one heard its neighbours."""
    for (left, _), (right, _) in itertools.product(forward, backward):
        bounds = np.concatenate([[-np.inf], right[:, PEAK], [np.inf]])
        peaks = left[:, PEAK, None]
        meets = (
            (left[:, TOKEN, None] == right[:, TOKEN])
            & (bounds[:-2] <= peaks)
            & (peaks <= bounds[2:])
        )
        starts = left[:, SCORE].cumsum() - left[:, SCORE]
        ends = right[:, SCORE].sum() - right[:, SCORE].cumsum()
        totals = starts[:, None] + np.maximum.outer(left[:, SCORE], right[:, SCORE]) + ends
        best: dict[bytes, tuple[int, int]] = {}  # Most places give the same tokens.
        for i, j in np.argwhere(meets)[(-totals[meets]).argsort(kind="stable")].tolist():
            best.setdefault(left[:i, TOKEN].tobytes() + right[j:, TOKEN].tobytes(), (i, j))
        for i, j in best.values():
            yield TokenHypothesis(
                np.concatenate([left[: i + 1], right[j + 1 :]]), float(totals[i, j])
            )


class JointSettings(TokenSearchSettings):
    """A token at a time, with an attention head and its partners."""

    kind: str = "joint"
    # A decoder on its own can lose its place, which a small validation set may not show.
    is_safer_than_greedy = True
    tuning_steps = (
        {"ctc_weight": 0.2},
        {"neural_weight": 0.2},
        {"backward_weight": 0.2},
        *LM_TUNING_STEPS,
    )

    threshold: PositiveFloat = 10.0
    ctc_weight: float = Field(default=0.5, ge=0, le=1)
    """CTC's share of the acoustic score. The decoders have the rest,"""
    backward_weight: float = Field(default=0.3, ge=0, le=1)
    """and of that, the one that goes the other way has this share when it rescores."""
    splice: bool = False
    """Search in both directions, and rescore the joins of their hypotheses too."""
    length_power: float = Field(default=1.0, ge=0, le=1)
    """Finished hypotheses are ranked by their score over their length to this power."""
    min_rate: NonNegativeFloat = 0.0
    """The fewest tokens a second."""
    max_rate: float | None = Field(default=None, ge=0, le=MAX_TOKENS_PER_SECOND)
    """In tokens a second. By default, the head's."""
    end_threshold: NonNegativeFloat = 0.0
    """A hypothesis ends only if that has at least this times the log-probability of any token."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < self.end_threshold < 1:
            raise ValueError("below 1, end_threshold lets nothing end. Use 0, or 1 or more.")
        if self.max_rate is not None and self.min_rate > self.max_rate:
            raise ValueError("min_rate is above max_rate. Change one.")
        return self

    def validate_for(self, roles: Collection[SearchRole], language: SearchLexicon) -> str | None:
        if not {"forward", "backward"} & set(roles):
            return "the joint search needs an attention head. Use kind=beam."
        if self.splice and not {"forward", "backward"} <= set(roles):
            return "splicing needs a forward and a backward attention head. Leave out splice."
        return None

    def unused_settings(
        self, roles: Collection[SearchRole], language: SearchLexicon
    ) -> dict[str, str]:
        idle = super().unused_settings(roles, language)
        if "ctc" not in roles:
            idle["ctc_weight"] = "no CTC head joins the search."
        if not {"forward", "backward"} <= set(roles):
            idle["backward_weight"] = "no decoder of the other direction rescores."
        return idle

    def build(self, language: SearchLexicon) -> "JointSearcher":
        return JointSearcher(self, language)

    def fallback_search(
        self, roles: Collection[SearchRole], language: SearchLexicon, greedy_wer: float
    ) -> BeamSettings | None:
        """CTC with an n-gram LM may beat a search that leans on a weak decoder."""
        if "ctc" in roles and language.lm and greedy_wer > _WEAK_DECODER_WER:
            return BeamSettings()
        return None

    def blend_with(self, fallback: SearchSettings) -> SearchSettings:
        """Let the decoder rescore the hypotheses of the tuned CTC search."""
        return SearchSettings.parse(fallback.dump() | {"kind": "rescore", "attention_weight": 0.5})


class JointSearcher:
    def __init__(self, settings: JointSettings, language: SearchLexicon) -> None:
        self._settings, self._language = settings, language
        self._parser = WordParser(settings, language)
        # Words can be followed only forwards. A backward search is told of them afterwards.
        self._lexicon_free = BeamSearcher(
            BeamSettings(), SearchLexicon(language.tokenizer.token_level(), language.policy)
        )

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        panel = ScorerSet.wrap(scorer)
        candidates, results = self.search_tokens(panel), []
        for row, added in enumerate(self._reverse_scores(panel, candidates)):
            own, timed = candidates[row], partial(_timed_tokens, panel, row, candidates[row])
            scores, power = added + [one.score for one in own], self._settings.length_power
            results.append(self._parser.nbest([one.ids for one in own], scores, timed, power))
        return results

    def search_tokens(self, panel: ScorerSet) -> list[list[TokenHypothesis]]:
        """For each utterance, distinct sequences in reading order."""
        if not self._settings.splice:
            return self._search(panel, panel.decoders[0])
        assert panel.forward and panel.backward
        pooled, both = [], (self._search(panel, one) for one in (panel.forward, panel.backward))
        for forward, backward in zip(*both, strict=True):
            size = self._settings.size
            joined = self._rank(splice_directions(forward[:size], backward[:size]))[:size]
            pooled.append(self._rank([*forward, *backward, *joined]))
        return self._rescore(panel, pooled)

    def _rescore(
        self, panel: ScorerSet, pooled: list[list[TokenHypothesis]]
    ) -> list[list[TokenHypothesis]]:
        """As the lead's own search would. A join that leaves out some speech sums too well."""
        settings, lead = self._settings, panel.decoders[0]
        sequences = [[one.ids for one in own] for own in pooled]
        totals = [
            settings.token_score * np.array([len(ids) for ids in own], float) for own in sequences
        ]
        for row, emissions in enumerate(panel.ctc.emissions if panel.ctc else ()):
            totals[row] += settings.ctc_weight * ctc_sequence_scores(emissions, sequences[row])
        judges = [
            (settings.neural_weight, lm) for lm in self._lm_scorers(len(pooled), lead.is_backward)
        ]
        judges.append((1 - settings.ctc_weight * bool(panel.ctc), lead))
        return [
            [
                TokenHypothesis(one.trace, score)
                for one, score in zip(own, scores.tolist(), strict=True)
            ]
            for own, scores in zip(
                pooled, add_weighted_scores(totals, sequences, judges), strict=True
            )
        ]

    def _search(self, panel: ScorerSet, decoder: SequenceScorer) -> list[list[TokenHypothesis]]:
        backward, emissions = decoder.is_backward, panel.ctc.emissions if panel.ctc else ()
        lms = self._lm_scorers(len(decoder.lengths), backward)
        words = self._lexicon_free if backward else self._parser.searcher
        found = LabelSyncBeamSearch(self._settings, words, decoder, lms, emissions).run()
        step = -1 if backward else 1
        return [
            self._rank([TokenHypothesis(trail[::step], score) for trail, score in own])
            for own in found
        ]

    def _rank(self, found: Iterable[TokenHypothesis]) -> list[TokenHypothesis]:
        """Distinct, and the best first."""
        settings, best = self._settings, dict[bytes, TokenHypothesis]()
        power = settings.length_power
        for one in sorted(found, key=lambda one: -one.score / (len(one.trace) + 1) ** power):
            best.setdefault(one.trace[:, TOKEN].tobytes(), one)
        return list(best.values())[: 3 * max(settings.size, settings.nbest)]

    def _lm_scorers(self, count: int, is_backward: bool) -> list[SequenceScorer]:
        lms = self._language.neural_lms if self._settings.neural_weight else ()
        return [lm.batch_scorer(count) for lm in lms if lm.is_backward == is_backward]

    def _reverse_scores(
        self, panel: ScorerSet, candidates: list[list[TokenHypothesis]]
    ) -> list[FloatArray]:
        """What the decoder and the LM of the other direction add to each score."""
        settings, (lead, *others) = self._settings, panel.decoders
        sequences = [[one.ids for one in own] for own in candidates]
        judges = [
            (settings.neural_weight, lm)
            for lm in self._lm_scorers(len(sequences), not lead.is_backward)
        ]
        share = settings.backward_weight * (1 - settings.ctc_weight * bool(panel.ctc))
        judges += [(share, others[0]), (-share, lead)] if others and share else []
        return add_weighted_scores([np.zeros(len(own)) for own in sequences], sequences, judges)


def _timed_tokens(
    panel: ScorerSet, row: int, candidates: Sequence[TokenHypothesis], at: int
) -> list[Token]:
    """CTC knows better than attention when a token is said."""
    aligned = align_tokens(panel.ctc.emissions[row], candidates[at].ids) if panel.ctc else None
    return aligned or tokens_from_attention(
        candidates[at].trace, int(panel.decoders[0].lengths[row])
    )
