"""Joint CTC/attention beam search (Watanabe et al., 2017), with shallow fusion of LMs.

The search is label-synchronous and batched. Each step runs the attention decoder and the neural
LMs, and the compiled `kernels.beam_search.label_sync_step` adds the CTC prefix scores, the lexicon
and the n-gram LM.

With `splice` it is a forward-backward search (Mimura et al., 2018), which joins the start of a
forward hypothesis to the end of a backward one, since each is most reliable where it began.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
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
    SearchRoles,
    SequenceScorer,
    Token,
    add_weighted_scores,
    tokens_from_attention,
)

TOKEN, PEAK, PROBABILITY, SCORE = range(4)
"""The columns of a trace: a token's id, attention peak, decoder probability and search score."""
_MIN_PRE_BEAM = 32  # Tokens tried for each hypothesis. A lexicon may rule out the likeliest ones.
_WEAK_DECODER_WER = 50.0  # Above this greedy WER, the attention decoder has learned little.


class JointSettings(TokenSearchSettings):
    """Label-synchronous beam search with an attention decoder, joined by CTC if there is one."""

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
    """The beam threshold: a hypothesis whose score is this far below the best is pruned."""
    ctc_weight: float = Field(default=0.5, ge=0, le=1)
    """CTC's share of the acoustic score. The attention decoders have the rest."""
    backward_weight: float = Field(default=0.3, ge=0, le=1)
    """The share of the decoders' weight for the one of the opposite direction, which rescores."""
    splice: bool = False
    """Whether to search in both directions, and also rescore splices of the two hypotheses."""
    length_power: float = Field(default=1.0, ge=0, le=1)
    """Length normalisation: finished hypotheses are ranked by score over length to this power."""
    min_rate: NonNegativeFloat = 0.0
    """The minimum length of a hypothesis, in tokens for each second of audio."""
    max_rate: float | None = Field(default=None, ge=0, le=MAX_TOKENS_PER_SECOND)
    """The maximum length, in tokens for each second of audio. By default it is the head's."""
    end_threshold: NonNegativeFloat = 0.0
    """A hypothesis may end only if the log-probability of end-of-sentence is at least this times
    that of the best other token. 0 turns the rule off."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < self.end_threshold < 1:
            raise ValueError("below 1, end_threshold lets nothing end. Use 0, or 1 or more.")
        if self.max_rate is not None and self.min_rate > self.max_rate:
            raise ValueError("min_rate is above max_rate. Change one.")
        return self

    def validate_for(self, roles: SearchRoles, language: SearchLexicon) -> str | None:
        if "forward" not in roles and "backward" not in roles:
            return "the joint search needs an attention head. Use kind=beam."
        if self.splice and not ("forward" in roles and "backward" in roles):
            return "splicing needs a forward and a backward attention head. Leave out splice."
        return None

    def unused_settings(self, roles: SearchRoles, language: SearchLexicon) -> dict[str, str]:
        unused = super().unused_settings(roles, language)
        if "ctc" not in roles:
            unused["ctc_weight"] = "no CTC head joins the search."
        if not ("forward" in roles and "backward" in roles):
            unused["backward_weight"] = "no decoder of the other direction rescores."
        return unused

    def build(self, language: SearchLexicon) -> "JointSearcher":
        return JointSearcher(self, language)

    def fallback_search(
        self, roles: SearchRoles, language: SearchLexicon, greedy_wer: float
    ) -> BeamSettings | None:
        """CTC with an n-gram LM may beat a search that leans on a weak decoder."""
        if "ctc" in roles and language.lm and greedy_wer > _WEAK_DECODER_WER:
            return BeamSettings()
        return None

    def blend_with(self, fallback: SearchSettings) -> SearchSettings:
        """Let the decoder rescore the hypotheses of the tuned CTC search."""
        return SearchSettings.parse(fallback.dump() | {"kind": "rescore", "attention_weight": 0.5})


class TokenHypothesis(NamedTuple):
    """A finished sequence of tokens, before it is grouped into words."""

    trace: FloatArray  # (U, 4), a row for each token but EOS
    score: float
    """The total score, including that of EOS but not those of the n-gram LM and the words."""

    @property
    def ids(self) -> list[int]:
        """The ids of its tokens."""
        return [int(token) for token in self.trace[:, TOKEN]]


Candidates = list[list[TokenHypothesis]]
"""The hypotheses of each utterance of a batch."""


class JointSearcher:
    """Searches for token sequences, rescores them, and groups the best into words."""

    def __init__(self, settings: JointSettings, language: SearchLexicon) -> None:
        self._settings, self._language = settings, language
        self._parser = WordParser(settings, language)
        # The lexicon and n-gram LM read only forwards, so they join a backward search afterwards.
        tokens_only = SearchLexicon(language.tokenizer.token_level(), language.policy)
        self._lexicon_free = BeamSearcher(BeamSettings(), tokens_only)

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        scorers = ScorerSet.wrap(scorer)
        candidates = self.search_tokens(scorers)
        results = []
        for utt, reverse_scores in enumerate(self._reverse_scores(scorers, candidates)):
            hyps = candidates[utt]
            sequences, scores = [hyp.ids for hyp in hyps], [hyp.score for hyp in hyps]
            timed = partial(_timed_tokens, scorers, utt, hyps)
            power = self._settings.length_power
            results.append(self._parser.nbest(sequences, reverse_scores + scores, timed, power))
        return results

    def search_tokens(self, scorers: ScorerSet) -> Candidates:
        """Return each utterance's distinct token sequences, in reading order."""
        if not self._settings.splice:
            return self._search(scorers, scorers.decoders[0])
        assert scorers.forward and scorers.backward
        forward_hyps = self._search(scorers, scorers.forward)
        backward_hyps = self._search(scorers, scorers.backward)
        size, pooled = self._settings.size, []
        for forward, backward in zip(forward_hyps, backward_hyps, strict=True):
            spliced = self._rank(splice_directions(forward[:size], backward[:size]))[:size]
            pooled.append(self._rank([*forward, *backward, *spliced]))
        return self._rescore(scorers, pooled)

    def _search(self, scorers: ScorerSet, decoder: SequenceScorer) -> Candidates:
        """Run the beam search in the direction of `decoder`."""
        emissions = scorers.ctc.emissions if scorers.ctc else ()
        lms = self._lm_scorers(len(decoder.lengths), decoder.is_backward)
        word_search = self._lexicon_free if decoder.is_backward else self._parser.searcher
        candidates = LabelSyncBeamSearch(self._settings, word_search, decoder, lms, emissions).run()
        step = -1 if decoder.is_backward else 1
        return [
            self._rank(TokenHypothesis(trace[::step], score) for trace, score in hyps)
            for hyps in candidates
        ]

    def _rescore(self, scorers: ScorerSet, candidates: Candidates) -> Candidates:
        """Score every candidate as the main decoder's own search would.

        The sum of a splice's token scores is too good if the splice leaves out some speech.
        """
        settings, main = self._settings, scorers.decoders[0]
        sequences = [[hyp.ids for hyp in hyps] for hyps in candidates]
        lengths = [np.array([len(hyp.trace) for hyp in hyps], float) for hyps in candidates]
        scores = [settings.token_score * num_tokens for num_tokens in lengths]
        if scorers.ctc:
            for utt, emissions in enumerate(scorers.ctc.emissions):
                scores[utt] += settings.ctc_weight * ctc_sequence_scores(emissions, sequences[utt])
        lms = self._lm_scorers(len(candidates), main.is_backward)
        rescorers = [(settings.neural_weight, lm) for lm in lms]
        rescorers.append((self._attention_weight(scorers), main))
        scores = add_weighted_scores(scores, sequences, rescorers)
        return [
            [hyp._replace(score=score) for hyp, score in zip(hyps, totals.tolist(), strict=True)]
            for hyps, totals in zip(candidates, scores, strict=True)
        ]

    def _reverse_scores(self, scorers: ScorerSet, candidates: Candidates) -> list[FloatArray]:
        """Compute what the decoder and the LMs of the opposite direction add to each score."""
        main, *opposite = scorers.decoders
        lms = self._lm_scorers(len(candidates), not main.is_backward)
        rescorers = [(self._settings.neural_weight, lm) for lm in lms]
        if opposite:  # It takes its weight from the main decoder.
            weight = self._settings.backward_weight * self._attention_weight(scorers)
            rescorers += [(weight, opposite[0]), (-weight, main)]
        sequences = [[hyp.ids for hyp in hyps] for hyps in candidates]
        zeros = [np.zeros(len(hyps)) for hyps in candidates]
        return add_weighted_scores(zeros, sequences, rescorers)

    def _attention_weight(self, scorers: ScorerSet) -> float:
        return 1 - self._settings.ctc_weight if scorers.ctc else 1.0

    def _rank(self, hyps: Iterable[TokenHypothesis]) -> list[TokenHypothesis]:
        """Return the best distinct hypotheses, up to three beams' worth, the best first."""
        power = self._settings.length_power
        by_tokens: dict[bytes, TokenHypothesis] = {}
        for hyp in sorted(hyps, key=lambda hyp: -hyp.score / (len(hyp.trace) + 1) ** power):
            by_tokens.setdefault(hyp.trace[:, TOKEN].tobytes(), hyp)
        return list(by_tokens.values())[: 3 * max(self._settings.size, self._settings.nbest)]

    def _lm_scorers(self, batch_size: int, is_backward: bool) -> list[SequenceScorer]:
        lms = self._language.neural_lms if self._settings.neural_weight else ()
        return [lm.batch_scorer(batch_size) for lm in lms if lm.is_backward == is_backward]


def _timed_tokens(
    scorers: ScorerSet, utt: int, hyps: Sequence[TokenHypothesis], index: int
) -> list[Token]:
    """Time a hypothesis by CTC alignment if possible, which is more precise than attention."""
    hyp = hyps[index]
    aligned = align_tokens(scorers.ctc.emissions[utt], hyp.ids) if scorers.ctc else None
    return aligned or tokens_from_attention(hyp.trace, int(scorers.decoders[0].lengths[utt]))


class _BatchBeams(NamedTuple):
    """The beams of a batch, which the compiled step updates in place."""

    paths: NDArray[Any]  # (B, size) the hypotheses, with those that have just ended last
    gains: FloatArray  # (B, size) the score of each one's last token
    counts: IntArray  # (B,) how many hypotheses there are
    num_active: IntArray  # (B,) how many of them have not ended
    floors: FloatArray  # (B,) the lowest score that is worth keeping
    max_lengths: IntArray  # (B,) in tokens
    last: IntArray  # (size,) scratch space for the last token of each parent


class LabelSyncBeamSearch:
    """The beam search of one batch in one direction, which adds one token at each step.

    In shapes, A is the number of utterances that are still active, and K their widest beam.
    """

    def __init__(
        self,
        settings: JointSettings,
        word_search: BeamSearcher,
        decoder: SequenceScorer,
        lms: Sequence[SequenceScorer],
        emissions: Sequence[Emissions],
    ) -> None:
        batch_size, beam_size = len(decoder.lengths), max(settings.size, settings.nbest)
        self._settings, self._beam_size, self._eos_id = settings, beam_size, decoder.eos_id
        self._decoder_step = decoder.make_step_fn()
        self._lm_steps = [lm.make_step_fn() for lm in lms]
        self._ctc = init_ctc_prefixes(settings.ctc_weight, emissions, decoder, beam_size)
        self._kernel_args = word_search.kernel_args(beam_size, settings.threshold)
        self._min_lengths = settings.min_rate * decoder.seconds
        self._beams = _BatchBeams(
            paths=word_search.initial_paths(batch_size, beam_size),
            gains=np.zeros((batch_size, beam_size)),
            counts=np.ones(batch_size, np.int64),
            num_active=np.ones(batch_size, np.int64),
            floors=np.full(batch_size, -np.inf),
            max_lengths=decoder.max_lengths(settings.max_rate),
            last=np.zeros(beam_size, np.int64),
        )
        self._ended: Candidates = [[] for _ in range(batch_size)]
        self._best_scores = np.full(batch_size, -np.inf)  # Of `_ended`, normalised by length.

    def run(self) -> Candidates:
        """Return one or more hypotheses for each utterance, unsorted and in decoding order."""
        from sonant.kernels.beam_search import label_sync_step  # numba is slow to import.

        beams, ctc, batch_size = self._beams, self._ctc, len(self._ended)
        active = utts = np.arange(batch_size)
        parents = np.zeros((batch_size, 1), np.int64)
        tokens = np.full((batch_size, 1), self._eos_id)
        traces = np.zeros((batch_size, 1, 0, 4))  # (A, K, tokens so far, 4)
        while len(utts):
            length = traces.shape[2]
            log_probs, peaks = self._decoder_step(active, parents, tokens)
            log_probs = np.fmax(log_probs, IMPOSSIBLE_SCORE)
            extra = self._length_scores(log_probs, length < self._min_lengths[utts, None])
            for lm_step in self._lm_steps:
                extra += self._settings.neural_weight * lm_step(active, parents, tokens).log_probs
            pre_beam = _pre_beam(log_probs + extra, self._beam_size)
            scores = extra + (1 - ctc.weight) * log_probs
            label_sync_step(length, utts, scores, pre_beam, traces, ctc, beams, self._kernel_args)

            parents, tokens = self._backpointers(utts)
            rows = np.arange(len(utts))[:, None]
            probs = np.exp(log_probs[rows, parents, tokens])
            gains = beams.gains[utts, : tokens.shape[1]]
            new_rows = np.stack([tokens, peaks[rows, parents, 0], probs, gains], axis=2)
            traces = np.concatenate([traces[rows, parents], new_rows[:, :, None]], axis=2)
            self._collect_ended(utts, traces)

            active = np.flatnonzero(beams.num_active[utts])
            utts = utts[active]
            kept = active, slice(beams.num_active[utts].max(initial=0))
            parents, tokens, traces = parents[kept], tokens[kept], traces[kept].copy()
        return self._ended

    def _length_scores(
        self, log_probs: NDArray[np.float32], is_early: NDArray[np.bool_]
    ) -> FloatArray:
        """Return each token's insertion bonus, (A, K, V + 1), and forbid an EOS that is early."""
        scores = np.full(log_probs.shape, self._settings.token_score, float)
        if threshold := self._settings.end_threshold:
            best_other = log_probs[..., :-1].max(axis=2)
            is_early = is_early | (log_probs[..., -1] < threshold * best_other)
        scores[..., -1] = IMPOSSIBLE_SCORE * is_early
        return scores

    def _backpointers(self, utts: IntArray) -> tuple[IntArray, IntArray]:
        """Return each new hypothesis's parent and token, both (A, K), padded with valid values."""
        counts = self._beams.counts[utts]
        paths = self._beams.paths[utts, : max(counts.max(), 1)]
        is_real = np.arange(paths.shape[1]) < counts[:, None]
        tokens = np.where(is_real & (paths["token"] >= 0), paths["token"], self._eos_id)
        return (paths["link"] * is_real).astype(np.int64), tokens.astype(np.int64)

    def _collect_ended(self, utts: IntArray, traces: FloatArray) -> None:
        """Keep the hypotheses that have just ended, and raise the pruning floor for the rest."""
        from sonant.kernels.beam_search import count_looping_tokens

        beams, length, power = self._beams, traces.shape[2], self._settings.length_power
        for utt, beam in zip(utts.tolist(), traces, strict=True):
            ended = self._ended[utt]
            for k in range(beams.num_active[utt], beams.counts[utt]):
                num_tokens = length - 1
                if not self._ctc.weight:  # Without CTC, nothing else keeps a decoder from looping.
                    num_tokens -= count_looping_tokens(beam[k], num_tokens)
                ended.append(TokenHypothesis(beam[k, :num_tokens].copy(), beam[k, :, SCORE].sum()))
                normalized = beams.paths["score"][utt, k] / length**power
                self._best_scores[utt] = max(self._best_scores[utt], normalized)
            if not (beams.num_active[utt] or ended):  # A closed vocabulary left no continuation.
                ended.append(TokenHypothesis(beam[0, :-1], 0.0))
        beams.floors[:] = self._best_scores * (length + 1) ** power - self._settings.threshold


def _pre_beam(scores: FloatArray, beam_size: int) -> IntArray:
    """Return the tokens to try for each hypothesis, best first, so that the rest prune sooner."""
    count = max(3 * beam_size // 2, _MIN_PRE_BEAM)
    if scores.shape[2] <= 2 * count:
        return (-scores).argsort(axis=2)
    best = (-scores).argpartition(count, axis=2)[..., :count]
    return np.take_along_axis(best, (-np.take_along_axis(scores, best, 2)).argsort(axis=2), 2)


def splice_directions(
    forward: Sequence[TokenHypothesis], backward: Sequence[TokenHypothesis]
) -> Iterator[TokenHypothesis]:
    """Yield every splice of a forward hypothesis's start with a backward hypothesis's end.

    Both are in reading order. They can meet at a token that they share, if its forward attention
    peak lies between the backward peaks of its two neighbours.
    """
    for (left, _), (right, _) in itertools.product(forward, backward):
        bounds = np.concatenate([[-np.inf], right[:, PEAK], [np.inf]])
        peaks = left[:, PEAK, None]
        is_between = (bounds[:-2] <= peaks) & (peaks <= bounds[2:])
        can_meet = is_between & (left[:, TOKEN, None] == right[:, TOKEN])
        before = left[:, SCORE].cumsum() - left[:, SCORE]
        after = right[:, SCORE].sum() - right[:, SCORE].cumsum()
        totals = before[:, None] + np.maximum.outer(left[:, SCORE], right[:, SCORE]) + after
        best: dict[bytes, tuple[int, int]] = {}  # Most meeting points give the same tokens.
        for i, j in np.argwhere(can_meet)[(-totals[can_meet]).argsort(kind="stable")].tolist():
            best.setdefault(left[:i, TOKEN].tobytes() + right[j:, TOKEN].tobytes(), (i, j))
        for i, j in best.values():
            trace = np.concatenate([left[: i + 1], right[j + 1 :]])
            yield TokenHypothesis(trace, float(totals[i, j]))


class CtcPrefixState(NamedTuple):
    """The CTC prefix scorer's state for a batch of beams. It is empty if `weight` is 0."""

    weight: float
    probs: NDArray[np.float32]  # (B, V + 1, T) probabilities
    lengths: IntArray  # (B,)
    states: FloatArray  # (2, B, size, 2, T + 1): two buffers, which swap at every step


def init_ctc_prefixes(
    weight: float, emissions: Sequence[Emissions], decoder: SequenceScorer, beam_size: int
) -> CtcPrefixState:
    """Start each utterance at the empty prefix, with its frames in the decoder's direction."""
    from sonant.kernels.beam_search import ctc_prefix_init  # numba is slow to import.

    if not (weight and emissions):
        weight, emissions = 0.0, ()
    lengths = decoder.lengths
    num_frames = lengths.max() if emissions else 0
    probs = np.zeros((len(lengths), decoder.eos_id + 1, num_frames), np.float32)
    states = np.empty((2, len(lengths), beam_size, 2, num_frames + 1))
    for i, utt in enumerate(emissions):
        log_probs = utt.frames[::-1] if decoder.is_backward else utt.frames
        probs[i, :, : lengths[i]] = _to_probs(log_probs)
        ctc_prefix_init(probs[i, -1], lengths[i], states[0, i, 0])
    return CtcPrefixState(float(weight), probs, lengths, states)


def ctc_sequence_scores(emissions: Emissions, sequences: Sequence[Sequence[int]]) -> FloatArray:
    """Compute the CTC log-probability of each sequence, summed over all its alignments."""
    from sonant.kernels.beam_search import ctc_prefix_extend, ctc_prefix_final, ctc_prefix_init

    probs, length = _to_probs(emissions.frames), len(emissions.frames)
    state, next_state = np.empty((2, 2, length + 1))
    scores = np.zeros(len(sequences))
    for i, ids in enumerate(sequences):
        ctc_prefix_init(probs[-1], length, state)
        for previous, token in itertools.pairwise([-1, *ids]):
            is_repeat = token == previous
            gain = ctc_prefix_extend(state, probs[token], probs[-1], length, is_repeat, next_state)
            scores[i] += math.log(gain) if gain > 0 else IMPOSSIBLE_SCORE
            state, next_state = next_state, state
        scores[i] += math.log(ctc_prefix_final(state, length))
    return scores


def _to_probs(log_probs: NDArray[np.float32]) -> NDArray[np.float32]:  # (T, V + 1) → (V + 1, T)
    from sonant.kernels.beam_search import MIN_LOG_PROB

    return np.exp(np.fmax(log_probs.T, MIN_LOG_PROB), order="C", dtype=np.float32)
