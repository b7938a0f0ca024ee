"""The frame by which each token has been said, for teaching a monotonic decoder to be prompt.

Cold and deep fusion: a gate through which a decoder hears a frozen LM (Sriram et al., 2018).

Greedy decoding that goes on from where it was, as each chunk of an utterance arrives.

A decoder that attends to the encoder's frames, and writes one token at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batch import Batch, Example
from sonant.corpus.utterance import TimedLabel, Utterance
from sonant.model.decoders.base import DecoderMemory, DecoderOutput, DecoderSettings, DecoderState
from sonant.model.file_format import AbsolutePath
from sonant.model.heads.autoregressive import (
    AutoregressiveHead,
    AutoregressiveSettings,
    DecoderScorer,
    TeacherForced,
)
from sonant.model.heads.base import (
    Head,
    HeadContext,
    HeadExport,
    HeadSettings,
    Heatmap,
    Loss,
    NoTargetError,
    Subgraph,
    TensorDict,
    TextHead,
    TrainingFacts,
    decoder_step_examples,
    name_tensors,
    select_tensors,
)
from sonant.model.heads.ctc import CtcHead
from sonant.model.heads.lm import LmHead, NeuralLmFile, build_lm
from sonant.model.heads.word_embedding import WordEmbeddingPredictor, WordEmbeddingSettings
from sonant.model.taps import Frames, Taps
from sonant.search.forced_alignment import align_tokens
from sonant.search.scorers import (
    MAX_TOKENS_PER_SECOND,
    Emissions,
    SearchRole,
    Token,
    TokenIds,
    tokens_from_attention,
)
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError, suggest
from sonant.utils.settings import RawConfig, SettingError, Settings


class BoundarySettings(Settings):
    """Where monotonic attention ought to stop for each token."""

    head: str | None = None
    """A CTC head, whose forced alignment gives them afresh for each batch,"""
    segmentation: str | None = None
    """or the name of the corpus's timings of words."""
    max_delay_seconds: NonNegativeFloat | None = None
    """In training, the attention cannot stop any later than this after a boundary."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.head) == bool(self.segmentation):
            raise ValueError("they come from a CTC head or from a segmentation. Name one of those.")
        return self


class TokenBoundaries:
    def __init__(
        self, settings: BoundarySettings, own: TextHead, heads: Mapping[str, Head]
    ) -> None:
        self._head, self._segmentation, self._ctc = own, settings.segmentation, None
        if settings.head:
            ctc = {name: one for name, one in heads.items() if isinstance(one, CtcHead)}
            able = {
                name: one
                for name, one in ctc.items()
                if one.output_signature() == own.output_signature()
            }
            if not (found := able.get(settings.head)):
                reason = "it must be a CTC head with the same units and frames. "
                place = "model", "heads", own.name, "boundaries", "head"
                raise SettingError(place, reason + suggest(settings.head, able))
            self._ctc = found

    def check(self, utterance: Utterance) -> None:
        if not self._segmentation:
            return
        timed = "".join(word.label for word in self._timed_words(utterance))
        if not timed or timed.replace(" ", "") != self._head.target_text(utterance).replace(
            " ", ""
        ):
            raise NoTargetError(
                f"its timings ('{self._segmentation}') are missing, or are not of its words. "
                "Make them with sonant align --format ctm, and name that in the data's timings."
            )

    @torch.no_grad()
    def __call__(
        self, taps: Taps, batch: Batch, sequences: Sequence[TokenIds]
    ) -> Tensor:  # (B, U + 1)
        """That of the end is the last frame."""
        lengths = taps[self._head.tap].lengths
        if self._ctc:
            rows = list(map(_ctc_boundaries, self._ctc.scorer(taps).emissions, sequences))
        else:
            rows = list(map(self._word_boundaries, batch.examples, sequences, lengths.tolist()))
        padded = pad_sequence([torch.tensor([*row, np.inf]) for row in rows], True, np.inf)
        return beside(padded.float().minimum(lengths[:, None] - 1), taps[self._head.tap].values)

    def _timed_words(self, utterance: Utterance) -> list[TimedLabel]:
        written = utterance.timings.get(self._segmentation or "", ())
        words = (
            TimedLabel(one.start, one.end, self._head.spelling.normalize(one.label))
            for one in written
        )
        return [word for word in words if word.label]

    def _word_boundaries(self, example: Example, ids: TokenIds, frames: int) -> NDArray[np.float64]:
        """A word's time is shared among its tokens by their letters, and a gap goes with the next
        word's start. Times count as shares of the whole, and so follow a change of speed."""
        words, letters = self._timed_words(example.utterance), self._letter_counts(ids)
        sizes = np.array(
            [self._letter_counts(self._head.tokenizer.encode(one.label)).sum() for one in words]
        )
        # Spelt another way, a word may have another number of letters.
        ends, places = sizes.cumsum(), letters.cumsum() * sizes.sum() / max(letters.sum(), 1)
        at = ends.searchsorted(places + np.where(letters, -1e-6, 1e-6)).clip(max=len(words) - 1)
        start, end = np.array([(one.start, one.end) for one in words])[at].T
        seconds = end - (end - start) * (ends[at] - places) / sizes[at].clip(min=1)
        return np.floor(seconds * frames / example.seconds + 1e-6)

    def _letter_counts(self, ids: Iterable[int]) -> NDArray[np.int64]:
        return np.array([len(self._head.tokenizer.tokens[at].strip()) for at in ids], np.int64)


def _ctc_boundaries(emissions: Emissions, ids: TokenIds) -> NDArray[np.float64]:
    if (tokens := align_tokens(emissions, list(ids))) is None:  # They are too many for CTC.
        return np.linspace(0, len(emissions.frames), len(ids), endpoint=False).round()
    return np.array([token.start for token in tokens], float)


class LmFusionSettings(Settings):
    """Cold or deep fusion with a frozen neural LM."""

    lm: AbsolutePath
    """It is read when training begins, and is then a part of the model."""
    reads: Literal["hidden", "logits"] = "hidden"
    """What the gate lets in: the LM's state, or its scores."""
    decoder: DecoderSettings = DecoderSettings.parse("lstm")
    """The LM's, which is filled in from its file."""


class LmFusion(nn.Module):
    def __init__(self, settings: LmFusionSettings, lm: LmHead, width: int) -> None:
        super().__init__()
        self.lm, self._reads_logits = lm, settings.reads == "logits"
        self.hear = nn.Linear(
            lm.eos_id + 1 if self._reads_logits else settings.decoder.width, width
        )
        self.gate, self.project = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.lm.eval()
        return self

    def forward(
        self, features: Tensor, tokens: Tensor, state: DecoderState
    ) -> tuple[Tensor, DecoderState]:
        with torch.no_grad():
            decoded = self.lm.decoder(tokens, state, ())
            said = self.lm.output(decoded.features) if self._reads_logits else decoded.features
        heard = self.hear(said)
        gate = self.gate(torch.cat([features, heard], dim=2)).sigmoid()
        return self.project(torch.cat([features, gate * heard], dim=2)).tanh(), decoded.state


class OnlineMochaDecoder:
    """A step whose attention finds nowhere to stop is taken again with the next chunk."""

    def __init__(self, head: "AutoregressiveHead") -> None:
        self._head, self._frames = head, list[torch.Tensor]()
        self._state: DecoderState = ()
        self._trace = np.zeros((0, 3))  # Token, peak and probability.
        self._is_finished = False

    def __call__(self, taps: Taps) -> Sequence[Token]:
        from sonant.kernels.beam_search import (
            count_looping_tokens,  # Importing numba takes a while.
        )

        head = self._head
        self._frames = [frames := torch.cat([*self._frames, taps[head.tap].values[0]])]
        start, memory = head.init_decoder(heard := {head.tap: Frames.from_single(frames)})
        state = head.decoder.extend_state(self._state, len(frames)) if self._state else start
        longest = head.scorer(heard).max_lengths()[0]
        while not self._is_finished and len(self._trace) < longest:
            last = int(self._trace[-1, 0]) if len(self._trace) else head.eos_id
            log_probs, decoded = head(torch.tensor([[last]], device=frames.device), state, memory)
            if (alignment := decoded.attention) is None or alignment.sum() < 0.999:
                break
            (best, token), state = log_probs[0, 0].max(dim=0), decoded.state
            trail = np.vstack(
                [self._trace, (int(token), int(alignment.argmax()), float(best.exp()))]
            )
            surplus = count_looping_tokens(trail, len(trail) - 1)
            self._is_finished = bool(token == head.eos_id or surplus)
            self._trace = trail[: len(trail) - surplus - self._is_finished]
        self._state = state
        return tokens_from_attention(self._trace, len(frames))


_MAX_HEATMAP_ROWS = 80
_LIMITS_TAP = "limits"
_LONG_TEXT_CHARS = 60  # With longer transcripts, an LSTM decoder takes most of the training time.
_VALID_CHARS_PER_MINUTE = 500  # Characters of validation data for each minute of the budget.


class AttentionHeadSettings(AutoregressiveSettings):
    """A decoder that attends to the frames, and writes a token at a time."""

    kind: str = "attention"
    default_search = "joint"
    extra_losses: ClassVar[tuple[str, ...]] = ("embedding", "quantity", "latency")

    smoothing: float = Field(default=0.1, ge=0, lt=1)
    max_rate: float = Field(default=40.0, gt=0, le=MAX_TOKENS_PER_SECOND)
    """The most tokens that it writes for a second. Quick speech has about 20 letters."""
    conversation: str | None = None
    """A label, or `recording`. The decoder goes on from each utterance that has it to the next."""
    init_lm: AbsolutePath | None = None
    """A neural LM whose weights the decoder starts with."""
    fusion: LmFusionSettings | None = None
    embedding: WordEmbeddingSettings | None = None
    boundaries: BoundarySettings | None = None

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if not self.decoder.can_attend:
            raise ValueError(
                f"a {self.decoder.kind} decoder cannot attend. Use lstm or transformer."
            )
        if self.conversation and (self.backward or not self.decoder.is_recurrent):
            raise ValueError("only a forward LSTM decoder can follow a conversation. Use one.")
        if self.backward and self.decoder.is_monotonic:
            raise ValueError("monotonic attention goes only forwards. Use another kind.")
        if self.boundaries and not self.decoder.is_monotonic:
            raise ValueError("boundaries are for monotonic attention. Use attention: mocha.")
        return self

    @property
    def role(self) -> SearchRole:
        return "backward" if self.backward else "forward"

    def conversation_label(self) -> str | None:
        return self.conversation

    def validate_loss(self, name: str) -> str | None:
        if name == "embedding" and not self.embedding:
            return "it needs word vectors. Give the head embedding: {vectors: FILE}."
        if name == "quantity" and not self.decoder.is_monotonic:
            return "it is for monotonic attention. Give the decoder attention: mocha."
        if name == "latency" and not self.boundaries:
            return "it needs boundaries. Give the head boundaries: {head: ctc}."
        return None

    def propose_defaults(self, name: str, facts: TrainingFacts) -> RawConfig:
        """Attention's cost grows with the product of an utterance's text and audio lengths."""
        validation: RawConfig = {"metric": "accuracy"} if name == facts.main_head else {}
        if minutes := facts.budget_minutes:
            affordable = _VALID_CHARS_PER_MINUTE * minutes / facts.median_chars
            count = int(np.clip(affordable, 20, max(200, 50 * minutes)))
            validation |= {"max_utterances": count, "train_sample": min(count // 2, 50)}
        proposal: RawConfig = {"validation": validation}
        if facts.median_chars > _LONG_TEXT_CHARS and not self.conversation:
            proposal["model"] = {"heads": {name: {"decoder": {"kind": "transformer"}}}}
        return proposal

    def defaults_from_files(self) -> RawConfig:
        implied: RawConfig = {}
        if self.init_lm:
            implied["decoder"] = NeuralLmFile(self.init_lm).settings.decoder.architecture()
        if self.fusion:
            implied["fusion"] = {
                "decoder": NeuralLmFile(self.fusion.lm).settings.decoder.architecture()
            }
        if self.embedding:
            implied["embedding"] = {"width": self.embedding.read_width()}
        return implied

    def build(self, context: HeadContext) -> "AttentionHead":
        return AttentionHead(self, context)


class AttentionHead(AutoregressiveHead):
    settings: AttentionHeadSettings

    def __init__(self, settings: AttentionHeadSettings, context: HeadContext) -> None:
        frame_width, width = context.taps[settings.tap].width, settings.decoder.width
        super().__init__(settings, context, frame_width)
        self.norm = (
            torch.nn.Identity() if self.tap == "encoder" else torch.nn.LayerNorm(frame_width)
        )
        self.boundaries: TokenBoundaries | None = None
        self.fusion: LmFusion | None = None
        self.embedding: WordEmbeddingPredictor | None = None
        if fusion := settings.fusion:
            self.fusion = LmFusion(fusion, build_lm(self, {"decoder": fusion.decoder}), width)
        if settings.embedding:
            self.embedding = WordEmbeddingPredictor(
                settings.embedding, self.tokenizer.tokens, width
            )

    def link_heads(self, heads: Mapping[str, Head]) -> None:
        if self.settings.boundaries:
            self.boundaries = TokenBoundaries(self.settings.boundaries, self, heads)

    def check_trainable(self, utterance: Utterance) -> None:
        if self.boundaries:
            self.boundaries.check(utterance)

    def load_init_weights(self, taken: HeadSettings | None = None) -> None:
        own = self.settings
        before = taken if isinstance(taken, AttentionHeadSettings) else AttentionHeadSettings()
        if own.init_lm and own.init_lm != before.init_lm:
            self.decoder.init_from_lm(self._load_lm(own.init_lm, own, "decoder").decoder)
        if self.fusion and own.fusion and own.fusion.lm != (before.fusion and before.fusion.lm):
            lm = self._load_lm(own.fusion.lm, own.fusion, "fusion.decoder")
            self.fusion.lm.load_state_dict(lm.state_dict())
        vectors = [one.embedding and one.embedding.vectors for one in (own, before)]
        if self.embedding and vectors[0] != vectors[1]:
            self.embedding.load_vectors()

    def _load_lm(
        self, source: str, like: AttentionHeadSettings | LmFusionSettings, key: str
    ) -> LmHead:
        lm = NeuralLmFile(source).load_for(self)
        if lm.is_backward != self.settings.backward:
            raise SonantError(f"{source} reads in the other direction. Use an LM like the head.")
        if (shape := lm.settings.decoder.architecture()) != like.decoder.architecture():
            raise SonantError(f"{source} is {shape}, unlike the head's {key}. Leave that out.")
        return lm

    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        frames, before = taps[self.tap], taps.get(self.carryover_tap)
        memory = self.decoder.init_memory(frames.map(self.norm))
        carried = before.values[:, 0] if before else None
        state = self.decoder.init_state(frames.lengths.size(0), memory, carried)
        if limits := taps.get(_LIMITS_TAP):
            state += (limits.values[..., 0],)
        if self.fusion:
            state += self.fusion.lm.decoder.init_state(frames.lengths.size(0), ())
        return state, memory

    def forward(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderOutput]:
        own = len(state) - (self.fusion.lm.decoder.num_state_tensors if self.fusion else 0)
        decoded = self.decoder(tokens, state[:own], memory)
        if self.fusion:
            features, lm_state = self.fusion(decoded.features, tokens, state[own:])
            decoded = decoded._replace(features=features, state=decoded.state + lm_state)
        log_probs = self.output(decoded.features).log_softmax(dim=-1)
        if self.embedding:
            log_probs = self.embedding.fuse(log_probs, decoded.features)
        return log_probs, decoded

    def _forward_batch(self, taps: Taps, batch: Batch, sampling: float) -> TeacherForced:
        if not (self.training and self.boundaries and self.settings.boundaries):
            return super()._forward_batch(taps, batch, sampling)
        boundaries = self.boundaries(taps, batch, sequences := self.batch_targets(taps, batch))
        if (delay := self.settings.boundaries.max_delay_seconds) is not None:
            limits = boundaries[..., None] + round(delay / self.frame_seconds)
            taps = taps | {_LIMITS_TAP: Frames(limits, taps[self.tap].lengths)}
        return self.teacher_force(taps, sequences, sampling)._replace(boundaries=boundaries)

    def _alignment_loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        taught = self.forward_batch(taps, batch)
        alignment = taught.output.attention
        assert alignment is not None
        if name == "quantity":
            lacking = taught.masked_sum(1 - alignment.sum(dim=2)).values
            return Loss(lacking.abs(), taught.num_tokens)
        assert self.boundaries
        if (due := taught.boundaries) is None:
            due = self.boundaries(taps, batch, self.batch_targets(taps, batch))
        times = torch.arange(alignment.size(2), dtype=alignment.dtype, device=alignment.device)
        return taught.masked_sum((alignment @ times - due).abs())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if name in ("quantity", "latency"):
            return self._alignment_loss(name, taps, batch)
        if name == "embedding" and self.embedding:
            return self.embedding.loss(self.forward_batch(taps, batch), self.settings.backward)
        return super().loss(name, taps, batch)

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        weights = self.embedding.fusion_weights() if self.embedding else {}
        return super().metrics(taps, batch) | {name: Loss(weights[name], 1) for name in weights}

    def scorer(self, taps: Taps) -> DecoderScorer:
        return DecoderScorer(self, taps, self.settings.max_rate)

    def online_decoder(self) -> OnlineMochaDecoder | None:
        return OnlineMochaDecoder(self) if self.settings.decoder.is_monotonic else None

    def export(self) -> HeadExport:
        def start(inputs: TensorDict) -> TensorDict:
            frames = Frames(inputs["encoded"], inputs["frames"])
            state, memory = self.init_decoder({self.tap: frames})
            return name_tensors("state", state) | name_tensors("memory", memory)

        def step(inputs: TensorDict) -> TensorDict:
            state, memory = select_tensors("state", inputs), select_tensors("memory", inputs)
            log_probs, decoded = self(inputs["tokens"][:, None], state, memory)
            outputs = {"log_probs": log_probs[:, 0], "attention": decoded.attention[:, 0]}
            return outputs | name_tensors("next_state", decoded.state)

        start_examples, step_examples = [], []
        for lengths, beam_size in (([7, 5], 3), ([40, 1, 13], 1), ([1], 2)):
            encoded = torch.randn(len(lengths), max(lengths), self.context.taps[self.tap].width)
            start_examples.append({"encoded": encoded, "frames": torch.tensor(lengths)})
            initial = start(start_examples[-1])
            state = [x.repeat_interleave(beam_size, 0) for x in select_tensors("state", initial)]
            initial |= name_tensors("state", state)
            step_examples += decoder_step_examples(
                step, initial, beam_size * len(lengths), self.eos_id
            )
        subgraphs = {
            "start": Subgraph(start, start_examples),
            "decoder": Subgraph(step, step_examples),
        }
        metadata = {"end": self.eos_id} | self.settings.model_dump(include={"backward", "max_rate"})
        return HeadExport(
            "attention", "encoded", lambda taps: taps[self.tap].values, metadata, subgraphs
        )

    def carryover_state(self, taps: Taps, batch: Batch | None) -> Tensor:
        taught = (
            self.forward_batch(taps, batch)
            if batch
            else self.teacher_force(taps, self._greedy_ids(taps))
        )
        assert taught.output.carryover is not None
        return taught.output.carryover[range(len(taught.targets)), taught.is_real.sum(dim=1) - 1]

    def heatmap(self, taps: Taps) -> Heatmap:
        [ids] = self._greedy_ids(taps)
        attention = self.teacher_force(taps, [ids]).output.attention
        assert attention is not None
        names = [self.tokenizer.tokens[at].strip() or "(space)" for at in ids]
        rows = [*names[:: -1 if self.settings.backward else 1], "(end)"][:_MAX_HEATMAP_ROWS]
        weights = attention[0, : len(rows)]
        weights = weights / weights.amax(dim=1, keepdim=True).clamp(min=1e-9)
        return Heatmap("Attention", rows, weights.numpy(force=True))

    def _greedy_ids(self, taps: Taps) -> list[list[int]]:
        return [[token.id for token in tokens] for tokens in self.scorer(taps).best_path()]
