"""Measure the seconds of AN4 trained per second, against ESPnet's Conformer.

The encoders have the same width, depth and frame rate (40 ms), except that our Conformer gets extra
layers until it has at least as many parameters as ESPnet's.

Our figure comes from a real run, and counts loading, augmentation, both CTC heads and Muon.
ESPnet gets its fair best: features made and padded in advance, the same 40 bins and narrow
feed-forward layers, no time warping, one CTC head, fused Adam, and the fastest of several batch
sizes and attention kinds. Rounds alternate, so a noisy machine slows both alike.
"""

import argparse
import itertools
import statistics
import time

import espnet_peer
from common import corpus, print_hardware, training_speed

from sonant.corpus.reader import read_corpus
from sonant.model.encoders.conformer import ConformerSettings
from sonant.utils.devices import disable_malloc_trim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=80)
parser.add_argument("--layers", type=int, default=6)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
shape = {"width": options.width, "layers": options.layers, "stride": 4, "expansion": 2}


def sonant_speed(kind, **settings):
    """Return sonant's training speed with this kind of encoder."""
    overrides = {
        "model.encoder": shape | {"kind": kind, "dropout": 0.1} | settings,
        "augment.specaugment.probability": 1,
    }
    return training_speed(400, corpus("an4"), overrides)


def new_peer(positions):
    settings = espnet_peer.Settings(options.width, options.layers, positions=positions)
    return espnet_peer.Peer(settings, data.texts, warps=False)


def espnet_speed(batch_seconds, positions, seconds):
    """Return ESPnet's training speed, measured over roughly `seconds`."""
    peer, count = new_peer(positions), int(seconds * 200 / batch_seconds)
    batches = list(itertools.islice(data.batches(peer.symbols, batch_seconds), count))
    for batch in batches:  # So that the convolutions have been compiled for every shape.
        peer.step(*batch)
    started = time.perf_counter()
    return sum(peer.step(*batch) for batch in batches) / (time.perf_counter() - started)


def count_params(encoder):
    return sum(param.numel() for param in encoder.parameters())


print_hardware()
disable_malloc_trim()  # Our runs do, so ESPnet has it from the start too.
data = espnet_peer.Data(read_corpus(corpus("an4"), "train").utterances)
choices = itertools.product((20, 40, 80), espnet_peer.POSITIONS)
trials = {choice: espnet_speed(*choice, seconds=3) for choice in choices}
for (batch_seconds, positions), speed in trials.items():
    print(f"ESPnet, batches of {batch_seconds} s, {positions} positions: {speed:.0f}×")
best = max(trials, key=trials.get)

peer_params = count_params(new_peer(best[1]).encoder)
for layers in itertools.count(options.layers):
    params = count_params(ConformerSettings(**shape | {"layers": layers}).build(40))
    if params >= peer_params:
        break
print(f"Parameters: {peer_params:,} in ESPnet's encoder, {params:,} in ours of {layers} layers")

contenders = {
    "ESPnet's Conformer": lambda: espnet_speed(*best, seconds=10),
    "sonant, lean (the default)": lambda: sonant_speed("lean"),
    "sonant, lean with attention": lambda: sonant_speed("lean", attention_every=2),
    "sonant, Conformer": lambda: sonant_speed("conformer", layers=layers),
}
rounds = [{name: run() for name, run in contenders.items()} for _ in range(options.rounds)]
medians = {name: statistics.median(speeds[name] for speeds in rounds) for name in contenders}
baseline = next(iter(medians.values()))
for name, speed in medians.items():
    spread = ", ".join(f"{speeds[name]:.0f}" for speeds in rounds)
    print(f"{name}: {speed:.0f}× real time ({spread}); {speed / baseline:.2f}× ESPnet")
