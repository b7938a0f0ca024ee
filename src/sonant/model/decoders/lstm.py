"""The LSTM decoder of Listen, Attend and Spell (Chan et al., 2016), and the LSTM language model."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders.attention import AttentionSettings
from sonant.model.decoders.base import (
    MASKED_ENERGY,
    DecoderMemory,
    DecoderNetwork,
    DecoderOutput,
    DecoderSettings,
    DecoderState,
)
from sonant.model.taps import Frames
from sonant.utils.devices import run_single_threaded

# Up to this width, and this many frames and elements of keys in a batch, a step is hardly faster on
# several threads.
_SERIAL_WIDTH, _SERIAL_FRAMES, _SERIAL_KEYS = 128, 1600, 100_000


class LstmDecoderSettings(DecoderSettings):
    """LSTM layers."""

    kind: str = "lstm"
    is_recurrent: ClassVar[bool] = True
    attention: AttentionSettings = AttentionSettings.parse("location")

    @property
    def is_monotonic(self) -> bool:
        return self.attention.is_monotonic

    def check_no_attention(self) -> None:
        if self.attention.dump() != LstmDecoderSettings().attention.dump():
            raise ValueError("its decoder has nothing to attend to. Leave out decoder.attention.")

    def build(self, tokens: int, frame_width: int | None) -> DecoderNetwork:
        return (
            AttentionLstmDecoder(self, tokens, frame_width)
            if frame_width
            else LstmDecoder(self, tokens)
        )


class LstmDecoder(DecoderNetwork):
    """Its state is the hidden and the cell values, each (N, layers, D)."""

    def __init__(self, settings: LstmDecoderSettings, tokens: int, context_width: int = 0) -> None:
        super().__init__()
        width, layers = settings.width, settings.layers
        self.embedding, self.dropout = nn.Embedding(tokens, width), nn.Dropout(settings.dropout)
        between = settings.dropout if layers > 1 else 0
        self.lstm = nn.LSTM(width + context_width, width, layers, batch_first=True, dropout=between)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        shape = count, 2, self.lstm.num_layers, self.lstm.hidden_size
        both = self.embedding.weight.new_zeros(shape) if carried is None else carried.view(shape)
        return both.unbind(1)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        before = tuple(part.transpose(0, 1).contiguous() for part in state)
        outputs, after = self.lstm(self.dropout(self.embedding(tokens)), before)
        return DecoderOutput(self.dropout(outputs), tuple(part.transpose(0, 1) for part in after))


class AttentionLstmDecoder(LstmDecoder):
    """Each step reads the last token and context, and then attends. Its state also has the
    context and the alignment, and in training perhaps the last frame (N, U) that each token to come
    may attend to."""

    def __init__(self, settings: LstmDecoderSettings, tokens: int, frame_width: int) -> None:
        super().__init__(settings, tokens, frame_width)
        self._frame_width = frame_width
        self.attention = settings.attention.build(settings.width, frame_width)
        self.project = nn.Linear(settings.width + frame_width, settings.width)

    def init_memory(self, frames: Frames) -> DecoderMemory:
        return self.attention.init_memory(frames)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        context = self.embedding.weight.new_zeros(count, self._frame_width)
        return (
            *super().init_state(count, memory, carried),
            context,
            self.attention.init_alignment(memory),
        )

    def extend_state(self, state: DecoderState, frames: int) -> DecoderState:
        return *state[:3], F.pad(state[3], (0, frames - state[3].size(2))), *state[4:]

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        steps = partial(self._unroll, state=state, memory=memory)
        embeddings = self.dropout(self.embedding(tokens))
        keys = memory[0]  # (B, heads, T, D)
        is_small = (
            self.lstm.hidden_size <= _SERIAL_WIDTH
            and len(keys) * keys.size(2) <= _SERIAL_FRAMES
            and keys.numel() <= _SERIAL_KEYS
        )
        results = run_single_threaded(steps, embeddings) if is_small else steps(embeddings)
        outputs, contexts, attended, carried, *after = results
        features = self.project(self.dropout(torch.cat([outputs, contexts], dim=2))).tanh()
        return DecoderOutput(features, tuple(after), attended.mean(dim=2), carried)

    def _unroll(
        self, embeddings: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, ...]:
        """Every step's output, context, alignment and carried state, and then the last state."""
        hidden, cells = [*state[0].unbind(1)], [*state[1].unbind(1)]
        context, weights, *limits = state[2:]
        layers, steps, own = self.lstm.all_weights, [], memory
        for embedded in embeddings.unbind(1):
            x = torch.cat([embedded, context], dim=1)
            for at, parameters in enumerate(layers):
                x = self.dropout(x) if at else x
                hidden[at], cells[at] = torch.lstm_cell(x, (hidden[at], cells[at]), *parameters)
                x = hidden[at]
            if limits:
                is_late = torch.arange(weights.size(2), device=x.device) > limits[0][:, :1]
                own = *memory[:2], memory[2].masked_fill(is_late[:, None, None], MASKED_ENERGY)
                limits = [limits[0][:, 1:]]
            context, weights = self.attention(x, weights, own)
            steps.append((x, context, weights, torch.cat(hidden + cells, dim=1).detach()))
        stacked = [torch.stack(part, 1) for part in (*zip(*steps, strict=True), hidden, cells)]
        return *stacked, context, weights, *limits
