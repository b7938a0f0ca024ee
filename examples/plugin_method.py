"""A plug-in with a whole method: a frontend, a head with its own metric and search, an update rule.

sonant train DATA --plugin examples/plugin_method.py --config examples/plugin_method.yaml
"""

from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from sonant import extend

WINDOW_SECONDS, HOP_SECONDS = 0.025, 0.01


class BandsSettings(extend.AudioFrontendSettings):
    """Log energies in frequency bands of equal width."""

    kind: str = "example-bands"
    bands: int = 40
    """The number of bands."""

    def build(self):
        return BandsFrontend(self, self.bands, extend.FeatureAxes(HOP_SECONDS, None))


class BandsFrontend(extend.AudioFrontend):
    """Its base class resamples the audio and normalises the features."""

    def compute_features(self, samples):
        size, hop = round(WINDOW_SECONDS * self.sample_rate), round(HOP_SECONDS * self.sample_rate)
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, size // 2), size)[::hop]
        power = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2
        energies = [band.sum(axis=1) for band in np.array_split(power, self.settings.bands, axis=1)]
        return np.log(np.stack(energies, axis=1) + 1e-6).astype(np.float32)  # (T, bands)


class MlpCtcSettings(extend.TextHeadSettings):
    """CTC with a hidden layer."""

    kind: str = "example-mlp-ctc"
    default_search = "example-blank-penalty"
    extra_metrics: ClassVar = {
        "confidence": extend.Metric("confidence {:.1f}%", higher_is_better=True)
    }

    def build(self, context):
        return MlpCtcHead(self, context)


class MlpCtcHead(extend.TextHead):
    """Its base class provides the tokenizer and the targets. The blank is the last class."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        width = context.taps[self.tap].width
        self.hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, len(self.units) + 1)

    def forward(self, taps):
        return self.output(self.hidden(taps[self.tap].values).relu()).log_softmax(dim=-1)

    def min_frames(self, target):
        return len(target) + int((target[1:] == target[:-1]).sum())

    def loss(self, name, taps, batch):
        log_probs, targets = self(taps), self.batch_targets(taps, batch)
        ids = extend.beside(torch.from_numpy(np.concatenate(targets)).long(), log_probs)
        lengths, target_lengths = taps[self.tap].lengths.tolist(), [len(t) for t in targets]
        losses = F.ctc_loss(
            log_probs.transpose(0, 1), ids, lengths, target_lengths, len(self.units), "none"
        )
        return extend.Loss(losses, sum(target_lengths))

    def metrics(self, taps, batch):
        frames = taps[self.tap]
        best = self(taps).amax(dim=-1).exp().masked_fill(~frames.is_real(), 0)
        return {"confidence": extend.Loss(100 * best.sum(dim=1), int(frames.lengths.sum()))}

    def scorer(self, taps):
        rows = zip(self(taps).numpy(force=True), taps[self.tap].lengths.tolist(), strict=True)
        return extend.FrameScores([extend.Emissions(row[:length]) for row, length in rows])


class BlankPenaltySearch(extend.SearchSettings):
    """Greedy decoding with a penalty on the blank, which trades deletions for insertions."""

    kind: str = "example-blank-penalty"
    tuning_steps = ({"penalty": 0.5},)

    penalty: float = 0.0
    """What is subtracted from the blank's log-probability."""

    def build(self, language):
        def decode(emissions):
            scores = emissions.frames.copy()
            scores[:, -1] -= self.penalty
            tokens = emissions.path_to_tokens(scores.argmax(axis=1))
            return [extend.Hypothesis(extend.tokens_to_words(language.tokenizer, tokens))]

        return lambda scorer: [decode(emissions) for emissions in extend.get_emissions(scorer)]


class CentralisedUpdate(extend.UpdateRule):
    """Gradient centralisation: each row of a weight's gradient is shifted to a mean of zero."""

    kind: str = "example-centralised"

    def compute_gradients(self, task, clocks, result):
        for _ in range(task.accumulate):
            task.forward_backward(task.next_batch(clocks, result), result, 1 / task.accumulate)
        for param in task.model.parameters():
            if param.grad is not None and param.ndim == 2:
                param.grad -= param.grad.mean(dim=1, keepdim=True)
