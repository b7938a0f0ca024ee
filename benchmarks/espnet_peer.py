"""Train ESPnet's Conformer with CTC, as the peer in the training benchmarks.

This uses ESPnet's model code, SpecAugment and warm-up schedule, with Adam, speed perturbation and
checkpoint averaging. It is spared the cost of ESPnet's trainer: the features are extracted once,
and stay in memory.
"""

import copy
import itertools
import time
from dataclasses import dataclass

import torch
from espnet2.asr.ctc import CTC
from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
from espnet2.asr.specaug.specaug import SpecAug
from espnet2.schedulers.warmup_lr import WarmupLR

from sonant.audio.io import Audio, read_signal
from sonant.corpus.batch import BatchSettings, pad_features
from sonant.model.frontends.spectral import LogMelSettings
from sonant.text.scoring import ErrorRates, UtteranceScore
from sonant.training.data.sampler import BucketingSampler

POSITIONS = {
    "relative": {"pos_enc_layer_type": "rel_pos", "selfattention_layer_type": "rel_selfattn"},
    "absolute": {"pos_enc_layer_type": "abs_pos", "selfattention_layer_type": "selfattn"},
}
_FRONTEND = LogMelSettings().build()


@dataclass(frozen=True)
class Settings:
    """The peer's size and hyperparameters. `rate` is the peak learning rate."""

    width: int = 96
    layers: int = 4
    rate: float = 0.004
    dropout: float = 0.1
    batch_seconds: float = 30
    positions: str = "relative"


class Data:
    """Features and transcripts in memory, with a copy of each utterance at each speed."""

    def __init__(self, utterances, speeds=(1,)):
        signals = [read_signal(utt.audio) for utt in utterances]
        self.features = [
            _FRONTEND.extract(Audio(signal.samples, round(signal.sample_rate * speed)))
            for signal in signals
            for speed in speeds
        ]
        self.texts = [utt.text for utt in utterances for _ in speeds]

    def batches(self, symbols, seconds, seed=0):
        """Yield batches of padded features, lengths, targets and target lengths, without end."""
        lengths = [len(features) / 100 for features in self.features]
        sampler = BucketingSampler(lengths, BatchSettings(seconds=seconds), seed)
        targets = [torch.tensor([symbols.index(char) for char in text]) for text in self.texts]
        for step in itertools.count():
            batch_targets = [targets[i] for i in sampler[step]]
            padded = torch.nn.utils.rnn.pad_sequence(
                batch_targets, batch_first=True, padding_value=-1
            )
            inputs = pad_features([self.features[i] for i in sampler[step]])
            yield *inputs, padded, torch.tensor([*map(len, batch_targets)])


class Peer(torch.nn.Module):
    """ESPnet's Conformer encoder and CTC head, with their optimiser and schedule."""

    def __init__(self, settings, texts, warps=True):
        super().__init__()
        self.symbols = ["", *sorted(set("".join(texts)))]
        self.encoder = ConformerEncoder(
            input_size=_FRONTEND.width,
            output_size=settings.width,
            attention_heads=2,
            linear_units=2 * settings.width,
            num_blocks=settings.layers,
            dropout_rate=settings.dropout,
            positional_dropout_rate=settings.dropout,
            macaron_style=True,
            rel_pos_type="latest",
            cnn_module_kernel=15,
            use_flash_attn=False,
            **POSITIONS[settings.positions],
        )
        self.ctc = CTC(len(self.symbols), settings.width)
        self.augment = SpecAug(
            apply_time_warp=warps, freq_mask_width_range=6, time_mask_width_range=15
        )
        self.optimizer = torch.optim.Adam(
            self.parameters(), settings.rate, (0.9, 0.98), weight_decay=1e-6, fused=True
        )
        self.schedule = WarmupLR(self.optimizer, warmup_steps=300)

    def step(self, inputs, lengths, targets, target_lengths):
        """Make an update, and return the seconds of audio in the batch."""
        encoded, frames, _ = self.encoder(*self.augment(inputs.clone(), lengths))
        self.optimizer.zero_grad()
        self.ctc(encoded, frames, targets, target_lengths).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters(), 5, foreach=True)
        self.optimizer.step()
        self.schedule.step()
        return int(lengths.sum()) / 100

    @torch.no_grad()
    def score(self, data):
        """Decode the data greedily, and return the error rates."""
        self.eval()
        scores = []
        for features, text in zip(data.features, data.texts, strict=True):
            encoded = self.encoder(*pad_features([features]))[0]
            best = self.ctc.argmax(encoded)[0].unique_consecutive()
            hyp = "".join(self.symbols[token] for token in best.tolist())
            scores.append(UtteranceScore("", text, " ".join(hyp.split())))
        return ErrorRates(scores)


def train(settings, utterances, valid, minutes, seed):
    """Train, and yield the model with the lowest validation CER at each of these times.

    The candidates are the previous best, ten checkpoints from the last quarter of the time, and
    their average. The clock is paused while they are scored and while the caller uses the model.
    """
    started = time.monotonic()
    torch.manual_seed(seed)
    data = Data(utterances, speeds=(0.9, 1, 1.1))
    peer, eval_model = Peer(settings, data.texts), Peer(settings, data.texts)
    batches, best = data.batches(peer.symbols, settings.batch_seconds, seed), []

    def error_of(weights):
        eval_model.load_state_dict(weights)
        return eval_model.score(valid).cer

    for limit in minutes:
        recent = []
        for share in torch.linspace(0.75, 1, 10).tolist():
            while time.monotonic() - started < 60 * limit * share:
                peer.step(*next(batches))
            recent.append(copy.deepcopy(peer.state_dict()))
        paused = time.monotonic()
        mean = {key: sum(weights[key] for weights in recent) / len(recent) for key in recent[-1]}
        best = [min([mean, *reversed(recent), *best], key=error_of)]
        eval_model.load_state_dict(best[0])
        yield eval_model
        started += time.monotonic() - paused
