"""The LSTM decoder of Listen, Attend and Spell (Chan et al., 2016), and the LSTM language model."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders import base
from sonant.model.decoders.attention import AttentionSettings
from sonant.model.decoders.base import DecoderMemory, DecoderNetwork, DecoderOutput, DecoderState
from sonant.model.taps import Frames
from sonant.utils.devices import run_single_threaded

# A step runs on one thread if the width, and the batch's numbers of frames and of key elements, are
# within these limits. More threads would hardly make it faster.
_SERIAL_WIDTH, _SERIAL_FRAMES, _SERIAL_KEYS = 128, 1600, 100_000


class LstmDecoderSettings(base.DecoderSettings):
    """An LSTM decoder."""

    kind: str = "lstm"
    is_recurrent = True

    attention: AttentionSettings = AttentionSettings.parse("location")
    """How it attends to the encoder's frames, in an attention head."""

    @property
    def is_monotonic(self) -> bool:
        return self.attention.is_monotonic

    def check_no_attention(self) -> None:
        if self.attention.dump() != LstmDecoderSettings().attention.dump():
            raise ValueError("its decoder has nothing to attend to. Leave out decoder.attention.")

    def build(self, vocab_size: int, frame_width: int | None) -> DecoderNetwork:
        if frame_width:
            return AttentionLstmDecoder(self, vocab_size, frame_width)
        return LstmDecoder(self, vocab_size)


class LstmDecoder(DecoderNetwork):
    """An LSTM without attention. Its state is the hidden and cell values, each (N, layers, D)."""

    def __init__(
        self, settings: LstmDecoderSettings, vocab_size: int, extra_width: int = 0
    ) -> None:
        super().__init__()
        width, layers = settings.width, settings.layers
        self.embedding, self.dropout = nn.Embedding(vocab_size, width), nn.Dropout(settings.dropout)
        dropout = settings.dropout if layers > 1 else 0  # It applies only between layers.
        self.lstm = nn.LSTM(width + extra_width, width, layers, batch_first=True, dropout=dropout)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        shape = count, 2, self.lstm.num_layers, self.lstm.hidden_size
        state = self.embedding.weight.new_zeros(shape) if carried is None else carried.view(shape)
        return state.unbind(1)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        before = tuple(part.transpose(0, 1).contiguous() for part in state)
        outputs, after = self.lstm(self.dropout(self.embedding(tokens)), before)
        return DecoderOutput(self.dropout(outputs), tuple(part.transpose(0, 1) for part in after))


class AttentionLstmDecoder(LstmDecoder):
    """An LSTM with attention. Each step reads the previous token and context, and then attends.

    Its state also has the context, (N, D), and the alignment, (N, H, T). In delay-constrained
    training, it ends with the last frame that each remaining token may attend to, (N, U).
    """

    def __init__(self, settings: LstmDecoderSettings, vocab_size: int, frame_width: int) -> None:
        super().__init__(settings, vocab_size, frame_width)
        self._frame_width = frame_width
        self.attention = settings.attention.build(settings.width, frame_width)
        self.project = nn.Linear(settings.width + frame_width, settings.width)

    def init_memory(self, frames: Frames) -> DecoderMemory:
        return self.attention.init_memory(frames)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        context = self.embedding.weight.new_zeros(count, self._frame_width)
        alignment = self.attention.init_alignment(memory)
        return *super().init_state(count, memory, carried), context, alignment

    def extend_state(self, state: DecoderState, num_frames: int) -> DecoderState:
        hidden, cells, context, alignment, *rest = state
        return hidden, cells, context, F.pad(alignment, (0, num_frames - alignment.size(2))), *rest

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        unroll = partial(self._unroll, state=state, memory=memory)
        embeddings = self.dropout(self.embedding(tokens))
        keys = memory[0]  # (B, heads, T, D)
        is_small = (
            self.lstm.hidden_size <= _SERIAL_WIDTH
            and len(keys) * keys.size(2) <= _SERIAL_FRAMES
            and keys.numel() <= _SERIAL_KEYS
        )
        results = run_single_threaded(unroll, embeddings) if is_small else unroll(embeddings)
        outputs, contexts, alignments, carryover, *new_state = results
        features = self.project(self.dropout(torch.cat([outputs, contexts], dim=2))).tanh()
        return DecoderOutput(features, tuple(new_state), alignments.mean(dim=2), carryover)

    def _unroll(
        self, embeddings: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, ...]:
        """Return all steps' outputs, contexts, alignments and carryover, then the last state."""
        hidden, cells = [*state[0].unbind(1)], [*state[1].unbind(1)]
        context, alignment, *limits = state[2:]
        keys, values, padding = memory
        layers, mask, steps = self.lstm.all_weights, padding, []
        for embedded in embeddings.unbind(1):
            x = torch.cat([embedded, context], dim=1)
            for i, params in enumerate(layers):
                x = self.dropout(x) if i else x
                hidden[i], cells[i] = torch.lstm_cell(x, (hidden[i], cells[i]), *params)
                x = hidden[i]
            if limits:
                is_late = torch.arange(alignment.size(2), device=x.device) > limits[0][:, :1]
                mask = padding.masked_fill(is_late[:, None, None], base.MASKED_ENERGY)
                limits = [limits[0][:, 1:]]
            context, alignment = self.attention(x, alignment, (keys, values, mask))
            steps.append((x, context, alignment, torch.cat(hidden + cells, dim=1).detach()))
        stacked = [torch.stack(part, 1) for part in (*zip(*steps, strict=True), hidden, cells)]
        return *stacked, context, alignment, *limits
