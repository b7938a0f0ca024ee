"""Time each augmentation effect, and the feature extraction that follows it, on one thread."""

import time
from functools import partial

import numpy as np
import torch
from common import corpus, print_hardware

from sonant.audio.effects import BackgroundNoise, Effect
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.model.frontends.base import FrontendSettings

torch.set_num_threads(1)
print_hardware()
utterances, rng = read_corpus(corpus("an4"), "test").utterances, np.random.default_rng(0)
sounds = [read_signal(utt.audio) for utt in utterances]
kinds = {name: kind for name, kind in Effect.kinds.items() if issubclass(kind, Effect)}
kinds["background"] = partial(BackgroundNoise, source=str(utterances[0].audio))
jobs = {name: partial(kind().process_audio, rng=rng) for name, kind in kinds.items()}
for name, job in (jobs | {"features": FrontendSettings.parse("logmel").build().extract}).items():
    job(sounds[0])
    started = time.perf_counter()
    for audio in sounds:
        job(audio)
    speed = sum(audio.seconds for audio in sounds) / (time.perf_counter() - started)
    print(f"{name:<11} {speed:7,.0f}× real time")
