"""Frame-synchronous beam search with a lexicon and an n-gram LM, for CTC and ASG.

This module holds the settings, prepares the arguments of the compiled loop in
`kernels.beam_search`, and turns its result into words. The attention and transducer searches build
on it: they share `WordSearchSettings`, and `WordParser` groups their tokens into words.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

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
from sonant.search.lexicon import SearchLexicon, TrieWeights
from sonant.search.scorers import (
    Emissions,
    FloatArray,
    FrameScores,
    OutputMap,
    Scorer,
    ScorerSet,
    SearchRoles,
    SequenceScorer,
    Token,
    TransducerScorer,
    ctc_output_map,
    get_emissions,
)
from sonant.utils.parallel import thread_map
from sonant.utils.settings import RawConfig

MAX_BEAM_SIZE = 100_000
MAX_TOKEN_BEAM_SIZE = 1000
"""The limit for searches that run a network on every hypothesis."""
LM_TUNING_STEPS: tuple[Mapping[str, float], ...] = (
    {"lm_weight": 0.4, "word_score": 1.0, "unknown_score": 1.0},  # Offsets each word's higher cost.
    {"word_score": 1.0, "unknown_score": 1.0},
    {"unknown_score": 2.0},
    {"lm_weight": 0.4},
    {"char_share": 0.2},
)

_LOWEST_SCORE = -1e20  # An impossible class stays finite, so that its sums can be compared.
# A token is not tried if it is further below the frame's best than this share of the threshold.
_TOKEN_THRESHOLD_RATIO = 0.6
_UNPARSED_SCORE = -1000.0  # The penalty for each token that `parse` has to drop.
_PARSER_SETTINGS = {"size": 20, "threshold": 100.0, "nbest": 1}
_NO_TRANSITIONS = np.zeros((0, 0), np.float32)
# A strong boost fills the beam with false starts of hotwords, which crowd out the true ones. So a
# pass with at most this boost comes first.
_MODERATE_BOOST = 4.0
# Tuning starts from the defaults of these settings, whatever an earlier tuning chose.
_RETUNED_KEYS = {"size", "threshold", "lm_weight", "char_share"}
_RETUNED_KEYS |= {"prior_weight", "internal_lm_weight", "crf_share"}
_RETUNED_KEYS |= {"word_score", "unknown_score", "letter_score", "blank_score", "space_temperature"}
# A CTC or ASG head has learned less about words than a decoder has, so its tuning starts higher.
_ASG_START: RawConfig = {"lm_weight": 1.6}
_CTC_START: RawConfig = {
    "lm_weight": 2.2,
    "prior_weight": 0.4,
    "internal_lm_weight": 0.35,
    "word_score": -1.0,
    "unknown_score": -1.0,
}
# With a large vocabulary, a few frames need far more hypotheses than the rest. So in equal time, a
# large beam with a low threshold makes fewer search errors than a small beam with a high one.
_TUNING_BEAM: RawConfig = {"size": 500, "threshold": 13.0}
_MAX_TUNED_SIZE = 2000  # A stream keeps this many back-pointers for every frame.
# With a character LM, these are near the best for a CTC head that writes characters, whether its
# encoder is pretrained or not. They were chosen on Kichwa and Malayalam.
_CHAR_LM_START: RawConfig = {
    "lm_weight": 2.2,
    "char_share": 0.6,
    "prior_weight": 0.7,
    "word_score": 0.5,
    "unknown_score": -1.0,
    "merge": "logadd",
}
_FULL_LM_WEIGHT = 1.5  # From this LM weight on, the scores of CTC-CRF may replace CTC's.
_SPACE_TEMPERATURE = 1.6  # A head is surer of word boundaries than the sound can justify.
# In a larger alphabet, each letter costs more under the LM and gains more from its prior. So the
# scores that offset those are these shares of their weight times the entropy of the letters.
_LETTER_SCORE_RATIO, _BLANK_SCORE_RATIO = 0.14, 0.62
# The scores of CTC-CRF hold no prior to divide by. They were trained with a bonus for each token,
# which is about this share of the tokens' entropy.
_CRF_LETTER_SCORE_RATIO, _CRF_LM_WEIGHT = 0.55, 2.6
_DESCRIBED_WEIGHTS = ("ctc", "attention", "backward", "neural", "lm", "prior", "internal_lm")


class WordSearchSettings(SearchSettings):
    """A beam search that knows about words.

    It maximises the acoustic score, plus the weighted log10 LM score, plus a score for each word.
    """

    size: int = Field(default=50, ge=1, le=MAX_BEAM_SIZE)
    """The beam size: how many hypotheses are kept at each step."""
    threshold: PositiveFloat = 14.0
    """The beam threshold: a hypothesis whose score is this far below the best is pruned."""
    lm_weight: float = Field(default=1.2, ge=0, le=1000)
    """The weight of the n-gram LM's log10 probability."""
    char_share: float = Field(default=0.5, ge=0, lt=1)
    """The share of `lm_weight` that goes to the character LM, if the model has one. The word LM
    gets the rest."""
    word_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The word insertion bonus, which is added for each word that the LM knows."""
    unknown_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The score that is added for each out-of-vocabulary (OOV) word, which the LM lacks."""
    spelling: Literal["uniform", "ngram"] = "uniform"
    """How the word LM scores the letters of an OOV word: all alike (`uniform`), or by a spelling
    model, which is a character n-gram that is learned from its words (`ngram`)."""
    vocabulary: Literal["open", "closed"] = "open"
    """Whether the search may output OOV words (`open`) or only listed ones (`closed`)."""
    smearing: Literal["max", "logadd", "none"] = "max"
    """LM look-ahead: an unfinished word gets the best (`max`) or the total (`logadd`) unigram
    probability of the words that it may become."""
    boost: NonNegativeFloat = Field(default=1.0, le=100)
    """The bonus for each letter or phone of a hotword. However large it is, a hotword replaces
    only words that sound like it."""
    nbest: int = Field(default=1, ge=1, le=MAX_BEAM_SIZE)
    """How many hypotheses are returned for each utterance."""

    def unused_settings(self, roles: SearchRoles, language: SearchLexicon) -> dict[str, str]:
        unused: dict[str, str] = {}
        if not language.lm:
            reason = "there is no LM. Add --lm FILE."
            unused |= dict.fromkeys(("lm_weight", "word_score", "spelling"), reason)
        elif self.vocabulary == "closed" or language.phone_tokenizer:
            unused["spelling"] = "only listed words can be written."
        if not language.char_lm:
            unused["char_share"] = "no character LM joins the search."
        if not (language.lm or language.lexicon or language.phone_tokenizer):
            unused["vocabulary"] = "there is no vocabulary. Add --lm FILE or --lexicon FILE."
        if self.vocabulary == "closed" and not language.lexicon:
            unused["unknown_score"] = "the vocabulary is closed."
        if not language.hotwords:
            unused["boost"] = "there is no hotword. Add --boost PHRASE."
        if not language.neural_lms:
            unused["neural_weight"] = "there is no neural LM. Add --lm FILE."
        if " " not in language.tokenizer.tokens:
            unused["silence_score"] = unused["force_silence"] = "there is no word separator token."
        return unused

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

    def tuning_start(self, roles: SearchRoles, language: SearchLexicon, vocabulary: str) -> Self:
        kept = self.model_dump(exclude=_RETUNED_KEYS)
        return self.parse(kept | {"vocabulary": vocabulary, "spelling": "ngram"})

    def wider_beams(self) -> list[RawConfig]:
        return [
            {"size": 3 * self.size, "threshold": self.threshold + 4},
            {"size": 10 * self.size, "threshold": self.threshold + 8},
        ]

    def scaled_lm_weights(self, factor: float) -> RawConfig:
        keys = {"lm_weight", "prior_weight", "internal_lm_weight", "neural_weight"}
        keys |= {"word_score", "unknown_score", "letter_score", "blank_score"}
        weights = self.model_dump(include=keys)
        return {key: round(factor * weight, 2) for key, weight in weights.items()}

    def describe(self, unused: Collection[str] = ()) -> str:
        values = self.model_dump(exclude=set(unused))
        keys = [*(f"{name}_weight" for name in _DESCRIBED_WEIGHTS), "char_share"]
        keys += ["word_score", "unknown_score"]
        keys += [key for key in ("letter_score", "blank_score") if values.get(key)]
        keys += ["space_temperature"] * (values.get("space_temperature", 1) != 1)
        parts = [f"{key} {values[key]:g}" for key in keys if key in values]
        if "vocabulary" in values:
            parts.append(f"{self.vocabulary} vocabulary")
        return ", ".join([f"{self.kind} {self.size}", *parts])


class BeamSettings(WordSearchSettings):
    """Frame-synchronous beam search over a CTC or ASG head, with a lexicon and an n-gram LM."""

    kind: str = "beam"
    uses_networks = False
    tuning_steps = (
        {"prior_weight": 0.25, "lm_weight": 0.3},  # One favours more tokens, and the other fewer.
        *LM_TUNING_STEPS,
        {"prior_weight": 0.15},
        {"letter_score": 0.5},
        {"internal_lm_weight": 0.2},
    )

    silence_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The score that is added for each frame of the word separator token."""
    letter_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The insertion bonus for each letter or phone. It offsets what a character LM charges for
    each letter, which would otherwise make the search drop some."""
    blank_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The score that is added for each frame of CTC's blank."""
    space_temperature: float = Field(default=1.0, ge=1, le=1000)
    """The temperature of a CTC head's word separator: in each frame, its log-odds against the best
    other class are divided by this. Above 1, the LM has more say in where words end."""
    prior_weight: float = Field(default=0.0, ge=0, le=2)
    """How much of each token's log prior is subtracted from a CTC head's scores. The LM favours
    common tokens too, so they would otherwise be favoured twice."""
    internal_lm_weight: float = Field(default=0.0, ge=0, le=2)
    """How much of a CTC head's internal LM is subtracted. That is what it has learned about the
    order of letters or phones within words, which the n-gram LM would otherwise count again."""
    crf_share: float = Field(default=0.0, ge=0, le=1)
    """How far the scores of CTC-CRF replace a CTC head's plain ones, if it has them."""
    merge: Literal["max", "logadd"] = "max"
    """Whether hypotheses that reach the same state keep the best score or sum their
    probabilities."""
    force_silence: bool = False
    """Whether the last word too must be followed by the word separator token."""

    def validate_for(self, roles: SearchRoles, language: SearchLexicon) -> str | None:
        if "ctc" not in roles and "other" not in roles:
            return f"the search '{self.kind}' needs a CTC or ASG head. Name one with --head."
        return None

    def unused_settings(self, roles: SearchRoles, language: SearchLexicon) -> dict[str, str]:
        unused = super().unused_settings(roles, language)
        if "ctc" not in roles:
            keys = "prior_weight", "internal_lm_weight", "blank_score", "space_temperature"
            unused |= dict.fromkeys(keys, "it is for a CTC head.")
        elif not language.lm:
            unused["prior_weight"] = unused["internal_lm_weight"] = unused["lm_weight"]
        if "silence_score" in unused:
            unused["space_temperature"] = unused["silence_score"]
        return unused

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

    def tuning_start(self, roles: SearchRoles, language: SearchLexicon, vocabulary: str) -> Self:
        weights = _ASG_START
        if self._is_character_ctc(roles, language):
            weights, entropy = dict(_CHAR_LM_START), language.trie.token_entropy()
            weights["letter_score"] = _letter_score(weights["lm_weight"], entropy)
            weights["blank_score"] = _blank_score(weights["prior_weight"], entropy)
            if language.has_spaced_words:
                weights["space_temperature"] = _SPACE_TEMPERATURE
        elif "prior_weight" not in self.unused_settings(roles, language):
            weights = _CTC_START
        if "crf" in roles and language.lm:
            letter_score = round(_CRF_LETTER_SCORE_RATIO * language.trie.token_entropy(), 2)
            if not self._is_character_ctc(roles, language):
                weights = {"lm_weight": _CRF_LM_WEIGHT}
            weights |= {"prior_weight": 0.0, "blank_score": 0.0, "letter_score": letter_score}
            weights["crf_share"] = 1.0
        return super().tuning_start(roles, language, vocabulary).model_copy(update=weights)

    @property
    def relative_cost(self) -> float:
        return self.size**0.6 * 1.2 ** min(self.threshold, 30)  # The beam is seldom full.

    def tuning_beam(self) -> RawConfig:
        return {} if self.uses_networks else _TUNING_BEAM

    def wider_beams(self) -> list[RawConfig]:
        sizes = {n: min(4**n * self.size, _MAX_TUNED_SIZE) for n in (1, 2)}
        return [{"size": size, "threshold": self.threshold + 2 * n} for n, size in sizes.items()]

    def refinement_steps(
        self, roles: SearchRoles, language: SearchLexicon
    ) -> Sequence[Mapping[str, float]]:
        if not self._is_character_ctc(roles, language):
            return ()
        entropy = language.trie.token_entropy()
        return (
            {"lm_weight": 0.5, "letter_score": _letter_score(0.5, entropy)},
            {"internal_lm_weight": 0.5, "letter_score": -round(0.35 * entropy, 2)},
            {"word_score": 1.0, "unknown_score": 1.0},
            {"unknown_score": 1.5},
            {"blank_score": 0.7},
            {"space_temperature": 0.6},
            {"prior_weight": 0.3, "blank_score": _blank_score(0.3, entropy)},
            {"letter_score": 0.6},
            {"char_share": 0.2},
        )

    def scaled_lm_weights(self, factor: float) -> RawConfig:
        temperature = round(1 + factor * (self.space_temperature - 1), 2)
        return super().scaled_lm_weights(factor) | {"space_temperature": temperature}

    def _is_character_ctc(self, roles: SearchRoles, language: SearchLexicon) -> bool:
        """Return whether it joins a character LM to a CTC head of characters, and nothing else."""
        if self.uses_networks or "ctc" not in roles or not language.char_lm:
            return False
        return all(len(token) == 1 for token in language.tokenizer.tokens)


def _letter_score(lm_weight: float, entropy: float) -> float:
    return round(_LETTER_SCORE_RATIO * lm_weight * entropy, 2)


def _blank_score(prior_weight: float, entropy: float) -> float:
    return round(_BLANK_SCORE_RATIO * prior_weight * entropy, 2)


class _BeamParams(NamedTuple):
    """The constants of a search, as the compiled loop reads them."""

    blank: int  # -1 for ASG, which has none.
    token_ids: NDArray[np.int32]  # This and the next two are an `OutputMap`'s.
    repeats: NDArray[np.int32]
    may_double: bool
    start: int  # The LM's start state.
    lm_weight: float
    threshold: float
    token_threshold: float  # A token this far below the frame's best is not tried.
    # A hypothesis is not extended if it needs more than these to stay in the beam:
    slack: float  # the most that a step can gain by ending a word,
    boost: float  # the most that it can gain inside a word,
    transition_slack: float  # and the most that it can gain from ASG's transitions.
    logadd: bool
    force_silence: bool
    distinct: bool  # Whether hypotheses with different words are kept apart, for an N-best list.


class _Workspace(NamedTuple):
    """The buffers of the compiled loop, which allocates nothing itself."""

    beam: NDArray[Any]  # The current hypotheses.
    next: NDArray[Any]  # The candidates for the next beam.
    tally: NDArray[Any]  # One record of counters and pruning bounds.
    table: NDArray[np.int32]  # A hash table over `next`, for merging.
    scores: NDArray[np.float64]  # Scratch space for pruning.
    tokens: NDArray[np.int64]  # The current frame's classes that are worth trying.
    frame_scores: NDArray[np.float64]  # The current frame's score for each class.
    links: NDArray[Any]  # The backpointers.


class BeamSearcher:
    """Runs the frame-synchronous beam search. Threads can share one."""

    def __init__(self, settings: BeamSettings, language: SearchLexicon) -> None:
        from sonant.kernels import beam_search  # numba is slow to import.

        self._kernel, self._settings, self._language = beam_search, settings, language
        self._beam_size = max(settings.size, settings.nbest)
        self._trie = language.trie
        weights = TrieWeights(**settings.model_dump(include=set(TrieWeights._fields)))
        self._weighted_trie = self._trie.apply_weights(weights)
        tokens = language.tokenizer.tokens
        self._space = tokens.index(" ") if " " in tokens else None
        self._ctc_offsets = np.zeros(len(tokens) + 1, np.float32)
        self._ctc_offsets[-1] = settings.blank_score
        if settings.prior_weight and language.lm:
            # The blank is taken to be as common as all the tokens together.
            self._ctc_offsets[:-1] = -settings.prior_weight * self._trie.token_priors()

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        return thread_map(self.search, get_emissions(scorer))

    def search(self, emissions: Emissions) -> list[Hypothesis]:
        """Return the N best hypotheses with distinct words for one utterance."""
        num_frames, num_classes = emissions.frames.shape
        workspace = self._make_workspace(num_frames, num_classes, self._beam_size)
        by_words: dict[tuple[str, ...], Hypothesis] = {}
        for hyp in self._advance(emissions, workspace, is_final=True):
            by_words.setdefault(tuple(word.word for word in hyp.words), hyp)
            if len(by_words) == self._settings.nbest:
                break
        return list(by_words.values())

    def online_decoder(self) -> OnlineSearcher:
        """Start the search of one streamed utterance. Each call searches only the new frames."""
        workspace: _Workspace | None = None

        def advance(emissions: Emissions) -> list[DecodedWord]:
            nonlocal workspace
            num_frames, num_classes = emissions.frames.shape
            workspace = workspace or self._make_workspace(num_frames, num_classes, self._beam_size)
            num_links = num_frames * self._beam_size
            if len(workspace.links) < num_links:
                workspace = workspace._replace(links=np.resize(workspace.links, 2 * num_links))
            return next(self._advance(emissions, workspace, is_final=False)).words

        return advance

    def parse(self, ids: Sequence[int]) -> Hypothesis:
        """Find the best words for exactly these tokens, by searching one-hot CTC emissions.

        In the result, each token's `start` is its index in `ids`.
        """
        vocab_size = len(self._language.tokenizer)
        frames = np.full((2 * len(ids) + 1, vocab_size + 1), -np.inf, np.float32)
        frames[::2, -1] = 0  # Blanks and tokens alternate.
        frames[1::2, -1] = _UNPARSED_SCORE
        frames[range(1, len(frames), 2), ids] = 0
        [(words, score)] = self.search(Emissions(frames))
        for i, word in enumerate(words):
            tokens = [token._replace(start=token.start // 2) for token in word.tokens]
            words[i] = word._replace(tokens=tokens)
        return Hypothesis(words, score)

    def kernel_args(self, size: int, threshold: float) -> tuple[Any, Any, _BeamParams, _Workspace]:
        """Return what the compiled steps of the other searches need to apply the lexicon and LM."""
        vocab_size = len(self._language.tokenizer)
        params = self._make_params(vocab_size, ctc_output_map(vocab_size), _NO_TRANSITIONS)
        params = params._replace(threshold=threshold, distinct=True)
        workspace = self._make_workspace(0, vocab_size + 1, size)
        return self._weighted_trie, self._trie.lm.tables, params, workspace

    def initial_paths(self, *shape: int) -> NDArray[Any]:
        """Return an array of empty hypotheses, for the searches that use `kernel_args`."""
        paths = np.zeros(shape, self._kernel.PATH)
        paths["state"], paths["token"] = self._trie.lm.start_state, -1
        paths["char_state"] = self._weighted_trie.char_start
        return paths

    def _advance(
        self, emissions: Emissions, workspace: _Workspace, is_final: bool
    ) -> Iterator[Hypothesis]:
        """Search the frames that `workspace` has not seen, and yield the beam, the best first."""
        kernel, trie, lm = self._kernel, self._weighted_trie, self._trie.lm.tables
        frames, output_map = _clamp_finite(emissions.frames), emissions.output_map
        is_ctc = emissions.transitions is None
        num_classes = len(output_map.token_ids)
        blank = num_classes - 1 if is_ctc else -1
        transitions = _NO_TRANSITIONS if is_ctc else _clamp_finite(emissions.transitions)
        if (  # The compiled loop checks no bounds.
            output_map.vocab_size != len(self._language.tokenizer)
            or frames.shape[1] != num_classes
            or not (is_ctc or transitions.shape == (num_classes, num_classes))
        ):
            raise ValueError(f"Emissions of shape {frames.shape} do not fit the vocabulary.")
        scores = frames
        if emissions.lm_frames is not None and self._language.lm and self._settings.crf_share:
            # These scores count on the LM, so they are used only as far as it has weight.
            limit = self._settings.lm_weight / _FULL_LM_WEIGHT
            share = np.float32(min(self._settings.crf_share, limit))
            scores = (1 - share) * frames + share * _clamp_finite(emissions.lm_frames)
        scores = self._calibrate(scores) if is_ctc else scores
        params = self._make_params(blank, output_map, transitions)
        count = kernel.search(scores, transitions, trie, lm, params, workspace, is_final)

        trace = np.empty((len(frames) + 1, 6))
        for path in workspace.beam[(-workspace.beam["score"][:count]).argsort(kind="stable")]:
            first_row = kernel.trace(frames, blank, workspace.links, int(path["link"]), trace)
            entry, end_entry = trie.entries[path["node"] :][:2]
            if not is_final and entry < end_entry and trie.needs_space[entry]:
                trace[-1, 5] = entry  # Show a complete word without waiting for the space after it.
            words = self._trace_to_words(trace[first_row:], None if is_ctc else output_map)
            yield Hypothesis(words, float(path["score"]))

    def _calibrate(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        """Apply the priors, the blank's score and the separator's temperature to CTC's scores."""
        scores, space = frames + self._ctc_offsets, self._space
        if space is not None and (temperature := self._settings.space_temperature) != 1:
            rivals = np.delete(frames, space, axis=1).max(axis=1)
            scores[:, space] = rivals + (frames[:, space] - rivals) / temperature
            scores[:, space] += self._ctc_offsets[space]
        return scores

    def _make_params(
        self, blank: int, output_map: OutputMap, transitions: NDArray[np.float32]
    ) -> _BeamParams:
        settings = self._settings
        boost = settings.boost if self._language.hotwords else 0.0
        max_word_gain = max(settings.word_score, settings.unknown_score, 0) + boost
        max_transition = 0.0
        if blank < 0:
            max_transition = float(np.ptp(transitions) + np.abs(transitions).max())
        token_threshold = (1 if boost else _TOKEN_THRESHOLD_RATIO) * settings.threshold
        margin = settings.threshold / 20 + max(settings.letter_score, 0)
        return _BeamParams(
            blank=blank,
            token_ids=output_map.token_ids,
            repeats=output_map.repeats,
            may_double=output_map.may_double,
            start=self._trie.lm.start_state,
            lm_weight=self._weighted_trie.word_weight,
            threshold=settings.threshold,
            token_threshold=token_threshold + max_transition + boost,
            slack=max_word_gain + settings.lm_weight + margin,
            boost=boost + margin,
            transition_slack=max_transition,
            logadd=settings.merge == "logadd",
            force_silence=settings.force_silence,
            distinct=settings.nbest > 1,
        )

    def _make_workspace(self, num_frames: int, num_classes: int, beam_size: int) -> _Workspace:
        capacity = 2 * beam_size + 8  # The candidates are pruned whenever they fill this.
        return _Workspace(
            beam=np.zeros(beam_size, self._kernel.PATH),
            next=np.zeros(capacity, self._kernel.PATH),
            tally=np.zeros(1, self._kernel.TALLY),
            table=np.zeros(2 << capacity.bit_length(), np.int32),
            scores=np.empty(capacity),
            tokens=np.empty(num_classes + 1, np.int64),
            frame_scores=np.empty(num_classes),
            links=np.empty((num_frames + 1) * beam_size, self._kernel.LINK),
        )

    def _trace_to_words(self, trace: FloatArray, asg_map: OutputMap | None) -> list[DecodedWord]:
        """Turn a backtrace into words.

        Each row has a class, its start and end frames, its best log-probability, and the trie
        entries of the words that end just before and just after it.
        """
        tokenizer, no_word = self._language.tokenizer, self._kernel.NO_WORD
        is_spelled = not self._language.phone_tokenizer
        ids, starts, ends, _, before, after = trace.clip(-2, 1e15).astype(int).T.tolist()
        tokens = list(map(Token, ids, starts, ends, np.exp(trace[:, 3].clip(max=0)).tolist()))
        offsets: Sequence[int] = range(len(tokens) + 1)  # Where each row's tokens begin.
        if asg_map:
            unpacked = list(asg_map.unpack([token for token in tokens if token.id >= 0]))
            offsets = np.searchsorted([row for row, _ in unpacked], offsets).tolist()
            tokens = [token for _, token in unpacked]

        words: list[DecodedWord] = []
        start = 0
        for row in np.flatnonzero((trace[:, 4:] != no_word).any(axis=1)).tolist():
            for entry, stop in ((before[row], offsets[row]), (after[row], offsets[row + 1])):
                if entry == no_word:
                    continue
                is_joined = is_spelled and words and tokenizer.tokens[tokens[start].id][0] != " "
                while tokenizer.tokens[tokens[start].id] == " ":
                    start += 1
                new = self._entry_words(entry, tokens[start:stop], hotword=len(words))
                if is_joined and words[-1].hotword is None and new[0].hotword is None:
                    last = words.pop()  # A script without spaces is written without them.
                    new[0] = DecodedWord(last.word + new[0].word, [*last.tokens, *new[0].tokens])
                words += new
                start = stop
        if is_spelled and self._settings.vocabulary == "open" and not self._settings.force_silence:
            unfinished = [token for token in tokens[start:] if token.id >= 0]
            words += tokens_to_words(tokenizer, unfinished)
        return words

    def _entry_words(self, index: int, tokens: list[Token], hotword: int) -> list[DecodedWord]:
        """Return the words of a trie entry. Those of a hotword get the number `hotword`."""
        tokenizer = self._language.tokenizer
        if index == self._kernel.UNLISTED:
            return tokens_to_words(tokenizer, tokens)
        entry = self._trie.entries[index]
        if not entry.hotword_ids:
            return [DecodedWord(entry.word, tokens)]
        if not entry.parts:
            return [word._replace(hotword=hotword) for word in tokens_to_words(tokenizer, tokens)]
        phones = iter(tokens)
        return [
            DecodedWord(word, list(itertools.islice(phones, num_phones)), hotword)
            for word, num_phones in entry.parts
        ]


def _clamp_finite(scores: Any) -> NDArray[np.float32]:
    return np.ascontiguousarray(np.fmin(np.fmax(scores, _LOWEST_SCORE), -_LOWEST_SCORE), np.float32)


class TokenSearchSettings(WordSearchSettings):
    """A search over an attention or transducer head, which has an implicit LM of its own."""

    tuning_steps = ({"neural_weight": 0.2}, *LM_TUNING_STEPS)

    size: int = Field(default=10, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    """The beam size: how many hypotheses are kept at each step."""
    nbest: int = Field(default=1, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    """How many hypotheses are returned for each utterance."""
    lm_weight: float = Field(default=0.6, ge=0, le=1000)
    """The weight of the n-gram LM's log10 probability."""
    neural_weight: float = Field(default=0.3, ge=0, le=1000)
    """The weight of each neural LM's log-probability (shallow fusion)."""
    token_score: float = Field(default=0.0, ge=-1000, le=1000)
    """The token insertion bonus, which is added for each token."""


class WordParser:
    """Groups the token sequences that a search has found into words, and ranks them."""

    def __init__(self, settings: TokenSearchSettings, language: SearchLexicon) -> None:
        shared = settings.model_dump(include=WordSearchSettings.model_fields.keys() - {"kind"})
        self.searcher = BeamSearcher(BeamSettings.parse(shared | _PARSER_SETTINGS), language)
        self._nbest = settings.nbest

    def nbest(
        self,
        sequences: Sequence[Sequence[int]],
        scores: FloatArray,
        timed_tokens: Callable[[int], Sequence[Token]],
        length_power: float = 0.0,
    ) -> list[Hypothesis]:
        """Add the LM and word scores to `scores`, and return one utterance's best distinct texts.

        `timed_tokens(i)` gives the tokens of `sequences[i]` with their times. It is called only for
        the sequences that are returned.
        """
        parsed = [self.searcher.parse(ids) for ids in sequences]
        totals = scores + [hyp.score for hyp in parsed]
        totals /= np.array([len(ids) + 1 for ids in sequences]) ** length_power
        by_words: dict[tuple[str, ...], Hypothesis] = {}
        for i in (-totals).argsort(kind="stable").tolist():
            text = tuple(word.word for word in parsed[i].words)
            if text not in by_words and len(by_words) < self._nbest:
                timed = timed_tokens(i)
                words = [
                    word._replace(tokens=[timed[token.start] for token in word.tokens])
                    for word in parsed[i].words
                ]
                by_words[text] = Hypothesis(words, float(totals[i]))
        return list(by_words.values())
