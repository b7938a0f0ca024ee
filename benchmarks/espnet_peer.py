"""ESPnet's Conformer with CTC: its own model code, SpecAugment, speed perturbation, Adam with its
warm-up schedule, and averaging of checkpoints.

It is spared what its own trainer would cost: the features are made once, and stay in memory.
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
    width: int = 96
    layers: int = 4
    rate: float = 0.004
    dropout: float = 0.1
    batch_seconds: float = 30
    positions: str = "relative"


class Data:
    def __init__(self, utterances, speeds=(1,)):
        signals = [read_signal(one.audio) for one in utterances]
        played = (Audio(one.samples, round(one.sample_rate * s)) for one in signals for s in speeds)
        self.features = [_FRONTEND.extract(one) for one in played]
        self.texts = [one.text for one in utterances for _ in speeds]

    def batches(self, symbols, seconds, seed=0):
        lengths = [len(one) / 100 for one in self.features]
        sampler = BucketingSampler(lengths, BatchSettings(seconds=seconds), seed)
        targets = [torch.tensor([symbols.index(one) for one in text]) for text in self.texts]
        for position in itertools.count():
            own = [targets[at] for at in sampler[position]]
            padded = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-1)
            inputs = pad_features([self.features[at] for at in sampler[position]])
            yield *inputs, padded, torch.tensor([*map(len, own)])


class Peer(torch.nn.Module):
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

    def step(self, inputs, lengths, targets, counts):
        """The seconds of audio that it took."""
        encoded, frames, _ = self.encoder(*self.augment(inputs.clone(), lengths))
        self.optimizer.zero_grad()
        self.ctc(encoded, frames, targets, counts).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters(), 5, foreach=True)
        self.optimizer.step()
        self.schedule.step()
        return int(lengths.sum()) / 100

    @torch.no_grad()
    def score(self, data):
        self.eval()
        comparisons = []
        for features, text in zip(data.features, data.texts, strict=True):
            best = self.ctc.argmax(self.encoder(*pad_features([features]))[0])[
                0
            ].unique_consecutive()
            heard = "".join(self.symbols[one] for one in best.tolist())
            comparisons.append(UtteranceScore("", text, " ".join(heard.split())))
        return ErrorRates(comparisons)


def train(settings, utterances, valid, minutes, seed):
    """Yields its best model on validation at each of these times: the one before, one of ten from
    the last quarter, or their mean. The clock stands still from then until it is resumed."""
    started = time.monotonic()
    torch.manual_seed(seed)
    data = Data(utterances, speeds=(0.9, 1, 1.1))
    peer, judged = Peer(settings, data.texts), Peer(settings, data.texts)
    batches, best = data.batches(peer.symbols, settings.batch_seconds, seed), []

    def error_of(weights):
        judged.load_state_dict(weights)
        return judged.score(valid).cer

    for limit in minutes:
        recent = []
        for share in torch.linspace(0.75, 1, 10).tolist():
            while time.monotonic() - started < 60 * limit * share:
                peer.step(*next(batches))
            recent.append(copy.deepcopy(peer.state_dict()))
        paused = time.monotonic()
        mean = {key: sum(one[key] for one in recent) / len(recent) for key in recent[-1]}
        best = [min([mean, *reversed(recent), *best], key=error_of)]
        judged.load_state_dict(best[0])
        yield judged
        started += time.monotonic() - paused
