"""The attention encoder-decoder (AED) head, as in Listen, Attend and Spell.

Its options are here too: cold and deep fusion with a frozen LM (Sriram et al., 2018), and for
monotonic attention (MoChA), the token boundaries that teach it to emit promptly, and streaming.
The decoder networks are in `model.decoders`. Teacher forcing and the label-smoothed cross-entropy
are in `autoregressive`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self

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
from sonant.search import scorers
from sonant.search.forced_alignment import align_tokens
from sonant.search.scorers import Emissions, SearchRole, Token, TokenIds
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError, suggest
from sonant.utils.settings import RawConfig, SettingError, Settings

_MAX_HEATMAP_ROWS = 80
_LIMITS_TAP = "limits"  # Passes the last frame that each token may attend to into `init_decoder`.
_LONG_TEXT_CHARS = 60  # With longer transcripts, an LSTM decoder takes most of the training time.
_VALID_CHARS_PER_MINUTE = 500  # Characters of validation data for each minute of the budget.


class LmFusionSettings(Settings):
    """Cold or deep fusion with a frozen neural LM."""

    lm: AbsolutePath
    """The neural LM's file or run folder. It is read when training begins, and is then a part of
    the model."""
    reads: Literal["hidden", "logits"] = "hidden"
    """What the decoder receives through the gate: the LM's hidden state, or its logits."""
    decoder: DecoderSettings = DecoderSettings.parse("lstm")
    """The LM's architecture, which is filled in from its file."""


class BoundarySettings(Settings):
    """The reference frame at which monotonic attention should stop for each token."""

    head: str | None = None
    """The CTC head whose forced alignment gives the boundaries, afresh for each batch."""
    segmentation: str | None = None
    """The name of the corpus's word timings that give the boundaries, in place of `head`."""
    max_delay_seconds: NonNegativeFloat | None = None
    """In training, the attention may stop at most this many seconds after a token's boundary."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.head) == bool(self.segmentation):
            raise ValueError("boundaries need one source. Set either head or segmentation.")
        return self


class AttentionHeadSettings(AutoregressiveSettings):
    """An attention decoder, which attends to the encoder's frames and emits one token at a time."""

    kind: str = "attention"
    default_search = "joint"
    extra_losses = ("embedding", "quantity", "latency")
    metric_charts = dict.fromkeys(("embedding_share", "embedding_sharpness"), "Fusion weights")

    smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Label smoothing: the share of each target's probability that goes to the other tokens."""
    max_rate: float = Field(default=40.0, gt=0, le=scorers.MAX_TOKENS_PER_SECOND)
    """The most tokens to emit for each second of audio. Fast speech has about 20 letters."""
    conversation: str | None = None
    """A label, or `recording`. The decoder carries its state from each utterance into the next one
    with the same value."""
    init_lm: AbsolutePath | None = None
    """A neural LM whose weights initialise the decoder."""
    fusion: LmFusionSettings | None = None
    """Cold or deep fusion with a frozen neural LM."""
    embedding: WordEmbeddingSettings | None = None
    """Word vectors for the decoder to predict too, through the `embedding` loss."""
    boundaries: BoundarySettings | None = None
    """Reference token boundaries for monotonic attention, which the `latency` loss needs."""

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if not self.decoder.can_attend:
            kind = self.decoder.kind
            raise ValueError(f"a {kind} decoder cannot attend. Use lstm or transformer.")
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
        defaults: RawConfig = {}
        if self.init_lm:
            defaults["decoder"] = NeuralLmFile(self.init_lm).settings.decoder.architecture()
        if self.fusion:
            lm_decoder = NeuralLmFile(self.fusion.lm).settings.decoder
            defaults["fusion"] = {"decoder": lm_decoder.architecture()}
        if self.embedding:
            defaults["embedding"] = {"width": self.embedding.read_width()}
        return defaults

    def build(self, context: HeadContext) -> "AttentionHead":
        return AttentionHead(self, context)


class AttentionHead(AutoregressiveHead):
    """An attention decoder. Its main loss is the cross-entropy, and it has three auxiliary ones.

    - `embedding` is the distance of its predicted word vectors from the targets'.
    - `quantity` is |expected number of stops − number of tokens|, for monotonic attention.
    - `latency` is the distance, in frames, of each expected stop from the token's boundary.
    """

    settings: AttentionHeadSettings

    def __init__(self, settings: AttentionHeadSettings, context: HeadContext) -> None:
        frame_width, width = context.taps[settings.tap].width, settings.decoder.width
        super().__init__(settings, context, frame_width)
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(frame_width)
        self.boundaries: TokenBoundaries | None = None
        self.fusion: LmFusion | None = None
        self.embedding: WordEmbeddingPredictor | None = None
        if fusion := settings.fusion:
            self.fusion = LmFusion(fusion, build_lm(self, {"decoder": fusion.decoder}), width)
        if embedding := settings.embedding:
            self.embedding = WordEmbeddingPredictor(embedding, self.units.tokens, width)

    def link_heads(self, heads: Mapping[str, Head]) -> None:
        if self.settings.boundaries:
            self.boundaries = TokenBoundaries(self.settings.boundaries, self, heads)

    def check_trainable(self, utterance: Utterance) -> None:
        if self.boundaries:
            self.boundaries.check(utterance)

    def load_init_weights(self, earlier: HeadSettings | None = None) -> None:
        new = self.settings
        old = earlier if isinstance(earlier, AttentionHeadSettings) else AttentionHeadSettings()
        if new.init_lm and new.init_lm != old.init_lm:
            self.decoder.init_from_lm(self._load_lm(new.init_lm, new.decoder, "decoder").decoder)
        if self.fusion and new.fusion and new.fusion.lm != (old.fusion and old.fusion.lm):
            lm = self._load_lm(new.fusion.lm, new.fusion.decoder, "fusion.decoder")
            self.fusion.lm.load_state_dict(lm.state_dict())
        old_vectors = old.embedding and old.embedding.vectors
        if self.embedding and new.embedding and new.embedding.vectors != old_vectors:
            self.embedding.load_vectors()

    def _load_lm(self, source: str, decoder: DecoderSettings, key: str) -> LmHead:
        """Load an LM, which must have the architecture `decoder`, the head's setting `key`."""
        lm = NeuralLmFile(source).load_for(self)
        if lm.is_backward != self.settings.backward:
            raise SonantError(f"{source} reads in the other direction. Use an LM like the head.")
        actual = lm.settings.decoder.architecture()
        if actual != decoder.architecture():
            raise SonantError(f"{source} is {actual}, unlike the head's {key}. Leave that out.")
        return lm

    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        """The state is the decoder's own, then any delay limits, then any fused LM's state."""
        frames, carried = taps[self.tap], taps.get(self.carryover_tap)
        batch_size = frames.lengths.size(0)
        memory = self.decoder.init_memory(frames.map(self.norm))
        initial = carried.values[:, 0] if carried else None
        state = self.decoder.init_state(batch_size, memory, initial)
        if limits := taps.get(_LIMITS_TAP):
            state += (limits.values[..., 0],)
        if self.fusion:
            state += self.fusion.lm.decoder.init_state(batch_size, ())
        return state, memory

    def forward(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderOutput]:
        lm_start = len(state) - (self.fusion.lm.decoder.num_state_tensors if self.fusion else 0)
        decoded = self.decoder(tokens, state[:lm_start], memory)
        if self.fusion:
            features, lm_state = self.fusion(decoded.features, tokens, state[lm_start:])
            decoded = decoded._replace(features=features, state=decoded.state + lm_state)
        log_probs = self.output(decoded.features).log_softmax(dim=-1)
        if self.embedding:
            log_probs = self.embedding.fuse(log_probs, decoded.features)
        return log_probs, decoded

    def _forward_batch(self, taps: Taps, batch: Batch, sampling: float) -> TeacherForced:
        if not (self.training and self.boundaries and self.settings.boundaries):
            return super()._forward_batch(taps, batch, sampling)
        sequences = self.batch_targets(taps, batch)
        boundaries = self.boundaries(taps, batch, sequences)
        max_delay = self.settings.boundaries.max_delay_seconds
        if max_delay is not None:
            limits = boundaries[..., None] + round(max_delay / self.frame_seconds)
            taps = taps | {_LIMITS_TAP: Frames(limits, taps[self.tap].lengths)}
        return self.teacher_force(taps, sequences, sampling)._replace(boundaries=boundaries)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if name in ("quantity", "latency"):
            return self._alignment_loss(name, taps, batch)
        if name == "embedding" and self.embedding:
            return self.embedding.loss(self.forward_batch(taps, batch), self.settings.backward)
        return super().loss(name, taps, batch)

    def _alignment_loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        forced = self.forward_batch(taps, batch)
        alignment, boundaries = forced.output.attention, forced.boundaries  # (B, U, T) and (B, U)
        assert alignment is not None
        if name == "quantity":
            missing_stops = forced.masked_sum(1 - alignment.sum(dim=2)).values
            return Loss(missing_stops.abs(), forced.num_tokens)
        assert self.boundaries
        if boundaries is None:
            boundaries = self.boundaries(taps, batch, self.batch_targets(taps, batch))
        times = torch.arange(alignment.size(2), dtype=alignment.dtype, device=alignment.device)
        return forced.masked_sum((alignment @ times - boundaries).abs())

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        weights = self.embedding.fusion_weights() if self.embedding else {}
        return super().metrics(taps, batch) | {name: Loss(weights[name], 1) for name in weights}

    def scorer(self, taps: Taps) -> DecoderScorer:
        return DecoderScorer(self, taps, self.settings.max_rate)

    def online_decoder(self) -> "OnlineMochaDecoder | None":
        return OnlineMochaDecoder(self) if self.settings.decoder.is_monotonic else None

    def export(self) -> HeadExport:
        def encode(taps: Taps) -> Tensor:
            return taps[self.tap].values

        def start(inputs: TensorDict) -> TensorDict:
            frames = Frames(inputs["encoded"], inputs["frames"])
            state, memory = self.init_decoder({self.tap: frames})
            return name_tensors("state", state) | name_tensors("memory", memory)

        def step(inputs: TensorDict) -> TensorDict:
            state, memory = select_tensors("state", inputs), select_tensors("memory", inputs)
            log_probs, decoded = self(inputs["tokens"][:, None], state, memory)
            outputs = {"log_probs": log_probs[:, 0], "attention": decoded.attention[:, 0]}
            return outputs | name_tensors("next_state", decoded.state)

        starts, steps = [], []  # Example inputs.
        for lengths, beam_size in (([7, 5], 3), ([40, 1, 13], 1), ([1], 2)):
            encoded = torch.randn(len(lengths), max(lengths), self.context.taps[self.tap].width)
            starts.append({"encoded": encoded, "frames": torch.tensor(lengths)})
            initial = start(starts[-1])
            state = [x.repeat_interleave(beam_size, 0) for x in select_tensors("state", initial)]
            initial |= name_tensors("state", state)
            steps += decoder_step_examples(step, initial, beam_size * len(lengths), self.eos_id)
        subgraphs = {"start": Subgraph(start, starts), "decoder": Subgraph(step, steps)}
        metadata = {"end": self.eos_id} | self.settings.model_dump(include={"backward", "max_rate"})
        return HeadExport("attention", "encoded", encode, metadata, subgraphs)

    def carryover_state(self, taps: Taps, batch: Batch | None) -> Tensor:
        if batch:
            forced = self.forward_batch(taps, batch)
        else:
            forced = self.teacher_force(taps, self._greedy_ids(taps))
        assert forced.output.carryover is not None
        return forced.output.carryover[range(len(forced.targets)), forced.is_real.sum(dim=1) - 1]

    def heatmap(self, taps: Taps) -> Heatmap:
        [ids] = self._greedy_ids(taps)
        attention = self.teacher_force(taps, [ids]).output.attention
        assert attention is not None
        names = [self.units.tokens[i].strip() or "(space)" for i in ids]
        rows = [*(names[::-1] if self.settings.backward else names), "(end)"][:_MAX_HEATMAP_ROWS]
        weights = attention[0, : len(rows)]
        weights = weights / weights.amax(dim=1, keepdim=True).clamp(min=1e-9)
        return Heatmap("Attention", rows, weights.numpy(force=True))

    def _greedy_ids(self, taps: Taps) -> list[list[int]]:
        return [[token.id for token in tokens] for tokens in self.scorer(taps).best_path()]


class LmFusion(nn.Module):
    """Cold or deep fusion: a gate that mixes a frozen LM's output into the decoder's features."""

    def __init__(self, settings: LmFusionSettings, lm: LmHead, width: int) -> None:
        super().__init__()
        self.lm, self._reads_logits = lm, settings.reads == "logits"
        lm_width = lm.eos_id + 1 if self._reads_logits else settings.decoder.width
        # This projects the LM's output. Model files use its name.
        self.hear = nn.Linear(lm_width, width)
        self.gate, self.project = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the frozen LM's dropout off."""
        super().train(mode)
        self.lm.eval()
        return self

    def forward(
        self, features: Tensor, tokens: Tensor, state: DecoderState
    ) -> tuple[Tensor, DecoderState]:
        """Return the fused features, (N, U, D), and the LM's state after `tokens`, (N, U)."""
        with torch.no_grad():
            decoded = self.lm.decoder(tokens, state, ())
            lm_output = self.lm.output(decoded.features) if self._reads_logits else decoded.features
        lm_features = self.hear(lm_output)
        gate = self.gate(torch.cat([features, lm_features], dim=2)).sigmoid()
        return self.project(torch.cat([features, gate * lm_features], dim=2)).tanh(), decoded.state


class TokenBoundaries:
    """Finds each target token's reference frame, from a CTC alignment or from word timings."""

    def __init__(
        self, settings: BoundarySettings, head: TextHead, heads: Mapping[str, Head]
    ) -> None:
        self._head, self._segmentation = head, settings.segmentation
        self._ctc = None
        if settings.head:
            signature = head.output_signature()
            candidates = {
                name: other
                for name, other in heads.items()
                if isinstance(other, CtcHead) and other.output_signature() == signature
            }
            if settings.head not in candidates:
                reason = "it must be a CTC head with the same tokenizer and frame rate. "
                key_path = "model", "heads", head.name, "boundaries", "head"
                raise SettingError(key_path, reason + suggest(settings.head, candidates))
            self._ctc = candidates[settings.head]

    def check(self, utterance: Utterance) -> None:
        """Raise `NoTargetError` if word timings are needed, and do not match the transcript."""
        if not self._segmentation:
            return
        timed_text = "".join(word.label for word in self._timed_words(utterance))
        text = self._head.target_text(utterance)
        if not timed_text or timed_text.replace(" ", "") != text.replace(" ", ""):
            raise NoTargetError(
                f"its timings ('{self._segmentation}') are missing, or are not of its words. "
                "Make them with sonant align --format ctm, and name that in the data's timings."
            )

    @torch.no_grad()
    def __call__(self, taps: Taps, batch: Batch, sequences: Sequence[TokenIds]) -> Tensor:
        """Return the frame of each token, (B, U + 1). That of EOS is the utterance's last."""
        lengths = taps[self._head.tap].lengths
        if self._ctc:
            rows = list(map(_ctc_boundaries, self._ctc.scorer(taps).emissions, sequences))
        else:
            rows = list(map(self._word_boundaries, batch.examples, sequences, lengths.tolist()))
        padded = pad_sequence([torch.tensor([*row, np.inf]) for row in rows], True, np.inf)
        return beside(padded.float().minimum(lengths[:, None] - 1), taps[self._head.tap].values)

    def _timed_words(self, utterance: Utterance) -> list[TimedLabel]:
        normalize = self._head.spelling.normalize
        timings = utterance.timings.get(self._segmentation or "", ())
        words = (TimedLabel(word.start, word.end, normalize(word.label)) for word in timings)
        return [word for word in words if word.label]

    def _word_boundaries(self, example: Example, ids: TokenIds, length: int) -> NDArray[np.float64]:
        """Divide each word's time among its tokens, in proportion to their letters.

        A word separator falls at the start of the next word. Times are scaled to the utterance's
        `length` in frames, so they follow speed perturbation.
        """
        words, encode = self._timed_words(example.utterance), self._head.units.encode
        token_sizes = self._letter_counts(ids)
        word_sizes = np.array([self._letter_counts(encode(word.label)).sum() for word in words])
        # Positions count letters. They are rescaled, as `ids` may be another pronunciation.
        word_ends = word_sizes.cumsum()
        token_ends = token_sizes.cumsum() * word_sizes.sum() / max(token_sizes.sum(), 1)
        nudged = token_ends + np.where(token_sizes, -1e-6, 1e-6)
        i = word_ends.searchsorted(nudged).clip(max=len(words) - 1)  # Each token's word.
        start, end = np.array([(word.start, word.end) for word in words])[i].T
        seconds = end - (end - start) * (word_ends[i] - token_ends) / word_sizes[i].clip(min=1)
        return np.floor(seconds * length / example.seconds + 1e-6)

    def _letter_counts(self, ids: Iterable[int]) -> NDArray[np.int64]:
        return np.array([len(self._head.units.tokens[i].strip()) for i in ids], np.int64)


def _ctc_boundaries(emissions: Emissions, ids: TokenIds) -> NDArray[np.float64]:
    tokens = align_tokens(emissions, list(ids))
    if tokens is None:  # There are too many tokens for CTC to align, so they are spread evenly.
        return np.linspace(0, len(emissions.frames), len(ids), endpoint=False).round()
    return np.array([token.start for token in tokens], float)


class OnlineMochaDecoder:
    """Greedy streaming decoding with monotonic attention.

    A step whose attention finds no frame to stop at is tried again when the next chunk arrives.
    """

    def __init__(self, head: AttentionHead) -> None:
        self._head = head
        self._encoded: list[Tensor] = []
        self._state: DecoderState = ()
        self._trace = np.zeros((0, 3))  # Token, attention peak and probability.
        self._is_finished = False

    def __call__(self, taps: Taps) -> Sequence[Token]:
        from sonant.kernels.beam_search import count_looping_tokens  # numba is slow to import.

        head = self._head
        encoded = torch.cat([*self._encoded, taps[head.tap].values[0]])
        self._encoded = [encoded]
        taps = {head.tap: Frames.from_single(encoded)}
        state, memory = head.init_decoder(taps)
        if self._state:
            state = head.decoder.extend_state(self._state, len(encoded))
        max_length = head.scorer(taps).max_lengths()[0]
        while not self._is_finished and len(self._trace) < max_length:
            last = int(self._trace[-1, 0]) if len(self._trace) else head.eos_id
            log_probs, decoded = head(torch.tensor([[last]], device=encoded.device), state, memory)
            if decoded.attention is None or decoded.attention.sum() < 0.999:
                break
            state = decoded.state
            log_prob, token = log_probs[0, 0].max(dim=0)
            row = int(token), int(decoded.attention.argmax()), float(log_prob.exp())
            trace = np.vstack([self._trace, row])
            num_looping = count_looping_tokens(trace, len(trace) - 1)
            self._is_finished = bool(token == head.eos_id or num_looping)
            self._trace = trace[: -1 - num_looping] if self._is_finished else trace
        self._state = state
        return scorers.tokens_from_attention(self._trace, len(encoded))
