"""wav2vec2-base-960h on the LibriSpeech sample, against `transformers` with the same threads.

The three take turns on each group of utterances, and the times include reading and decoding.
`transformers` gets one utterance at a time, since padding changes this model's output.

python benchmarks/wav2vec2.py [--every 1]
"""

import argparse
import time

import numpy as np
import soundfile
import torch
import transformers
from common import corpus, print_hardware

import sonant
from sonant.corpus.reading import read_corpus
from sonant.recognition.emitting import emit
from sonant.text.scoring import Comparison, Scores

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--every", type=int, default=1, help="take one utterance in this many")
parser.add_argument("--data", default=f"{corpus('librispeech')}:test")
options = parser.parse_args()

NAME, GROUP = "facebook/wav2vec2-base-960h", 16
utterances = read_corpus(options.data, None).utterances[:: options.every]
processor = transformers.AutoProcessor.from_pretrained(NAME)
network = transformers.AutoModelForCTC.from_pretrained(NAME).eval()
exact, int8 = (sonant.load(f"hf:{NAME}", int8=one) for one in (False, True))


@torch.inference_mode()
def logits(path):
    samples = soundfile.read(path, dtype="float32")[0]
    return network(**processor(samples, sampling_rate=16_000, return_tensors="pt")).logits[0]


SYSTEMS = {
    "transformers": lambda paths: [processor.decode(logits(one).argmax(1)) for one in paths],
    "sonant": lambda paths: [one.text for one in exact.transcribe(paths)],
    "sonant --int8": lambda paths: [one.text for one in int8.transcribe(paths)],
}
print_hardware()
paths = [str(one.audio) for one in utterances]
seconds, texts = dict.fromkeys(SYSTEMS, 0.0), {name: [] for name in SYSTEMS}
for system in SYSTEMS.values():
    system(paths[:1])
for start in range(0, len(paths), GROUP):
    for name, system in SYSTEMS.items():
        started = time.perf_counter()
        texts[name] += system(paths[start : start + GROUP])
        seconds[name] += time.perf_counter() - started

audio = sum(soundfile.info(path).duration for path in paths)
for name, own in texts.items():
    scores = Scores(Comparison(u.id, u.text, text) for u, text in zip(utterances, own, strict=True))
    same = sum(a.split() == b.split() for a, b in zip(own, texts["transformers"], strict=True))
    print(
        f"{name}: WER {scores.wer:.2f}% {np.round(scores.interval(), 1)}, "
        f"{audio / seconds[name]:.1f}× real time, {seconds['transformers'] / seconds[name]:.2f}× "
        f"as fast, {same} of {len(own)} texts the same"
    )
columns, worst = [*range(4, network.config.vocab_size), 0], 0.0
batched = emit(exact._model, exact._head, paths[:GROUP])
for path, own in zip(paths, batched, strict=False):
    gaps = np.abs(own.emissions.frames - logits(path)[:, columns].log_softmax(1).numpy())
    worst = max(worst, gaps.max())
print(f"largest difference in log-probability, in padded batches: {worst:.1e}")
