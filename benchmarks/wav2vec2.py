"""Compare wav2vec2-base-960h on the LibriSpeech sample with `transformers`, on the same threads.

The three take turns on each group of utterances, and the times include reading and decoding.
`transformers` gets one utterance at a time, since padding changes this model's output.

python benchmarks/wav2vec2.py [--every 1]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from common import corpus, print_hardware

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.batch import pad_features
from sonant.corpus.reader import read_corpus
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--every", type=int, default=1, help="take one utterance in this many")
parser.add_argument("--data", default=f"{corpus('librispeech')}:test")
options = parser.parse_args()

NAME, GROUP = "facebook/wav2vec2-base-960h", 16
utterances = read_corpus(options.data, None).utterances[:: options.every]
processor = transformers.AutoProcessor.from_pretrained(NAME)
network = transformers.AutoModelForCTC.from_pretrained(NAME).eval()
exact, int8 = sonant.load(f"hf:{NAME}", int8=False), sonant.load(f"hf:{NAME}", int8=True)


@torch.inference_mode()
def logits(path):
    """Return the logits that `transformers` computes for a file."""
    samples = soundfile.read(path, dtype="float32")[0]
    return network(**processor(samples, sampling_rate=16_000, return_tensors="pt")).logits[0]


SYSTEMS = {
    "transformers": lambda paths: [processor.decode(logits(path).argmax(1)) for path in paths],
    "sonant": lambda paths: [hyp.text for hyp in exact.transcribe(paths)],
    "sonant --int8": lambda paths: [hyp.text for hyp in int8.transcribe(paths)],
}
print_hardware()
paths = [str(utt.audio) for utt in utterances]
seconds, texts = dict.fromkeys(SYSTEMS, 0.0), {name: [] for name in SYSTEMS}
for system in SYSTEMS.values():
    system(paths[:1])
for start in range(0, len(paths), GROUP):
    for name, system in SYSTEMS.items():
        started = time.perf_counter()
        texts[name] += system(paths[start : start + GROUP])
        seconds[name] += time.perf_counter() - started

audio = sum(soundfile.info(path).duration for path in paths)
for name, hyps in texts.items():
    scores = ErrorRates(
        UtteranceScore(utt.id, utt.text, text) for utt, text in zip(utterances, hyps, strict=True)
    )
    same = sum(a.split() == b.split() for a, b in zip(hyps, texts["transformers"], strict=True))
    print(
        f"{name}: WER {scores.wer:.2f}% {np.round(scores.wer_interval(), 1)}, "
        f"{audio / seconds[name]:.1f}× real time, {seconds['transformers'] / seconds[name]:.2f}× "
        f"as fast, {same} of {len(hyps)} texts the same"
    )


def sonant_logits(model, inputs, dtype):
    """Return the logits that sonant computes for each row of a padded batch."""
    with torch.no_grad():
        taps = model.to(dtype)(inputs[0].to(dtype), inputs[1])
        rows = zip(model.text_head().logits(taps), taps["encoder"].lengths, strict=True)
    return [row[:length] for row, length in rows]


def max_difference(first, second):
    return f"{max((a - b).abs().max() for a, b in zip(first, second, strict=True)):.1e}"


# sonant drops the special tokens 1 to 3, and puts the blank, 0, last.
columns = [*range(4, network.config.vocab_size), 0]
shortest = sorted(utterances, key=lambda utt: Path(str(utt.audio)).stat().st_size)[:8]
features = [exact.model.frontend.extract(read_signal(utt.audio)) for utt in shortest]
expected = {}
for dtype in (torch.float32, torch.float64):
    with torch.no_grad():
        rows = (
            network.to(dtype)(torch.tensor(inputs.T, dtype=dtype)).logits for inputs in features
        )
        expected[dtype] = [row[0][:, columns] for row in rows]
    actual = sonant_logits(exact.model, pad_features(features), dtype)
    print(f"logits of a padded batch in {dtype}: within {max_difference(actual, expected[dtype])}")
print(f"transformers in the two precisions: within {max_difference(*expected.values())}")
