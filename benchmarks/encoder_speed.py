"""Compare the throughput of sonant's w2v-BERT encoder with that of `transformers`, layer for layer.

python benchmarks/encoder_speed.py [--layers 16] [--seconds 60]

Both get the same features of utterances that are spread over Kichwa's dev set, sorted by length
into batches. `transformers` runs in float32, in bfloat16 and with PyTorch's dynamic int8, on one
utterance at a time and on padded batches. A precision that is far slower than its best on a second
of audio is not run further. The systems take turns on each batch. The error is the norm of the
last layer's difference from `transformers` in float32, over the norm of that layer.
"""

import argparse
import copy
import time
import warnings
from functools import partial

import numpy as np
import torch
import transformers
from common import corpus, print_hardware

from sonant.audio.io import read_signal
from sonant.corpus.batch import BatchSettings, pad_features, split_into_batches
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.model.hf_hub import download_model
from sonant.model.io import load_model
from sonant.model.lora_linear import quantize_int8

FRAMES_PER_SECOND = 100
MAX_SLOWDOWN = 3
REFERENCE = "transformers, float32, unbatched"


def read_batches(frontend, seconds, batch_seconds):
    """Return the features of about this much speech, in batches of similar lengths."""
    utterances = read_corpus(corpus("kichwa"), "valid", Reading(tiers=["default"])).utterances
    features = []
    for index in np.random.default_rng(0).permutation(len(utterances)):
        if sum(map(len, features)) < seconds * FRAMES_PER_SECOND:
            features.append(frontend.extract(read_signal(utterances[index].audio)))
    durations = np.array([len(rows) / FRAMES_PER_SECOND for rows in features])
    batches = split_into_batches(
        durations.argsort(), durations, BatchSettings(seconds=batch_seconds)
    )
    return [[features[index] for index in batch] for batch in batches]


def run_sonant(model, batch):
    """Return the last layer's output for each utterance."""
    frames = model(*pad_features(batch))["encoder"]
    return [row[:length] for row, length in zip(frames.values, frames.lengths, strict=True)]


def run_padded(network, batch):
    """Do the same with `transformers`, which takes the frames in pairs."""
    inputs, lengths = pad_features([rows.reshape(len(rows) // 2, -1) for rows in batch])
    mask = torch.arange(inputs.size(1)) < lengths[:, None] if len(batch) > 1 else None
    outputs = network(inputs.to(network.dtype), attention_mask=mask).last_hidden_state
    return [row[:length].float() for row, length in zip(outputs, lengths, strict=True)]


def run_unbatched(network, batch):
    """Run `transformers` on one utterance at a time, with no padding."""
    return [run_padded(network, [rows])[0] for rows in batch]


def timed(system, batch):
    """Return the seconds that a system takes, and its outputs."""
    started = time.perf_counter()
    outputs = system(batch)
    return time.perf_counter() - started, outputs


def hf_systems(folder, layers, probe):
    """Return the ways to run `transformers` that are worth timing, by their names."""
    exact = transformers.AutoModel.from_pretrained(folder, num_hidden_layers=layers).eval()
    with warnings.catch_warnings(action="ignore"):
        int8 = torch.ao.quantization.quantize_dynamic(exact, {torch.nn.Linear})
    networks = {"float32": exact, "bfloat16": copy.deepcopy(exact).bfloat16(), "dynamic int8": int8}
    seconds = {}
    for name, network in networks.items():
        run_unbatched(network, [probe[:4]])
        seconds[name] = timed(partial(run_unbatched, network), [probe])[0]
    systems = {}
    for name, network in networks.items():
        slowdown = seconds[name] / min(seconds.values())
        if slowdown > MAX_SLOWDOWN and network is not exact:
            print(f"transformers, {name}: left out, as it is {slowdown:.0f} times slower")
            continue
        systems[f"transformers, {name}, unbatched"] = partial(run_unbatched, network)
        systems[f"transformers, {name}, batched"] = partial(run_padded, network)
    return systems


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:facebook/w2v-bert-2.0")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="how much speech to time")
    parser.add_argument("--batch-seconds", type=float, default=20)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_hardware()

    exact, int8 = (load_model(options.model, False, max_layers=options.layers) for _ in range(2))
    quantize_int8(int8)
    batches = read_batches(exact.frontend, options.seconds, options.batch_seconds)
    probe = batches[-1][-1][:FRAMES_PER_SECOND]
    systems = hf_systems(download_model(options.model), options.layers, probe)
    peers = list(systems)
    for name, model in (("sonant, float32", exact), ("sonant, int8", int8)):
        systems[name] = partial(run_sonant, model)
        systems[name]([probe])

    seconds, outputs = dict.fromkeys(systems, 0.0), {name: [] for name in systems}
    for batch in batches:
        for name, system in systems.items():
            with torch.inference_mode():
                elapsed, rows = timed(system, batch)
            seconds[name] += elapsed
            outputs[name] += rows

    audio = sum(len(rows) for batch in batches for rows in batch) / FRAMES_PER_SECOND
    fastest, expected = min(peers, key=seconds.get), torch.cat(outputs[REFERENCE])
    print(f"{len(outputs[REFERENCE])} utterances, {audio:.0f} s. Ratios are to: {fastest}")
    for name in systems:
        error = (torch.cat(outputs[name]) - expected).norm() / expected.norm()
        speeds = f"{audio / seconds[name]:.2f}× real time, {seconds[fastest] / seconds[name]:.2f}×"
        print(f"{name}: {speeds} as fast, error {error:.2%}")


if __name__ == "__main__":
    main()
