"""A plug-in with an encoder, a head and a loss. examples/plugin.yaml trains all three:

sonant train DATA --plugin examples/plugin.py --config examples/plugin.yaml
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from sonant import extend


class GruSettings(extend.EncoderSettings):
    kind: str = "example-gru"

    def build(self, input_width):
        return GruEncoder(self, input_width)


class GruEncoder(extend.Encoder):
    """Stacks `stride` frames into one, then runs bidirectional GRUs."""

    def __init__(self, settings, input_width):
        super().__init__()
        width, self.stride = settings.width, settings.stride
        self.front = nn.Linear(input_width * self.stride, width)
        self.layers = nn.ModuleList(
            nn.GRU(width, width // 2, bidirectional=True) for _ in range(settings.layers)
        )
        self.layer_taps = [extend.Tap(width, self.stride)] * settings.layers

    def forward(self, inputs):
        x = inputs.values.masked_fill(~inputs.is_real()[..., None], 0)
        x = F.pad(x, (0, 0, 0, -x.size(1) % self.stride))
        x = self.front(x.reshape(x.size(0), -1, self.stride * x.size(2)))
        lengths, outputs = (inputs.lengths + self.stride - 1) // self.stride, []
        for layer in self.layers:
            packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            change, _ = rnn.pad_packed_sequence(
                layer(packed)[0], batch_first=True, total_length=x.size(1)
            )
            x = x + change
            outputs.append(extend.Frames(x, lengths))
        return outputs


class WordCountSettings(extend.HeadSettings):
    kind: str = "example-word-count"

    def build(self, context):
        return WordCountHead(self, context)


class WordCountHead(extend.Head):
    """Learns how many words an utterance has."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.output = nn.Linear(context.taps[self.tap].width, 1)

    def target(self, utterance):
        if not utterance.text:
            raise extend.NoTargetError("it has no words to count. Add a transcript.")
        return len(utterance.text.split())

    def loss(self, name, taps, batch):
        frames = taps[self.tap]
        votes = torch.sigmoid(self.output(frames.values)[..., 0] - 2)
        counted = votes.masked_fill(~frames.is_real(), 0).sum(dim=1)
        truth = torch.tensor(batch.targets(self.name))
        return extend.Loss((counted - extend.beside(truth, counted)).abs(), int(truth.sum()))


class Smoothness(extend.Objective):
    """Penalises change from each frame of a tap to the next."""

    kind: str = "example-smoothness"
    tap: str = "encoder"

    def loss(self, model, taps, batch):
        frames = taps[self.tap]
        change = frames.values.diff(dim=1).square().mean(dim=2)
        is_real = frames.is_real()[:, 1:]
        return extend.Loss(change.masked_fill(~is_real, 0).sum(dim=1), int(is_real.sum()))
