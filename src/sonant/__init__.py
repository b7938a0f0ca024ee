"""Turn recordings and transcripts into a speech recogniser.

The names in `__all__` and those in `sonant.extend` are the public surface. They load on
first use, so that `sonant --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sonant.corpus.options import Reading
    from sonant.errors import SonantError
    from sonant.experiments.adapting import Adaptation, adapt
    from sonant.experiments.kshot import Shots, kshot
    from sonant.model.asg import AsgLoss
    from sonant.recognition.evaluation import Evaluation, evaluate
    from sonant.recognition.exporting.exporter import export
    from sonant.recognition.recognizer import Recognizer, load
    from sonant.recognition.retuning import Tuning, tune
    from sonant.recognition.streaming import TranscriptStream
    from sonant.recognition.transcript import (
        AlignedWord,
        Alignment,
        LiveTranscript,
        Transcript,
        Word,
    )
    from sonant.training.launch import resume, train
    from sonant.training.run import Run

__version__ = "0.1.0"
__all__ = [
    "Adaptation",
    "AlignedWord",
    "Alignment",
    "AsgLoss",
    "Evaluation",
    "LiveTranscript",
    "Reading",
    "Recognizer",
    "Run",
    "Shots",
    "SonantError",
    "Transcript",
    "TranscriptStream",
    "Tuning",
    "Word",
    "adapt",
    "evaluate",
    "export",
    "kshot",
    "load",
    "resume",
    "train",
    "tune",
]

_HOMES = {
    "Adaptation": "experiments.adapting",
    "AlignedWord": "recognition.transcript",
    "Alignment": "recognition.transcript",
    "AsgLoss": "model.asg",
    "Evaluation": "recognition.evaluation",
    "LiveTranscript": "recognition.transcript",
    "Reading": "corpus.options",
    "Recognizer": "recognition.recognizer",
    "Run": "training.run",
    "Shots": "experiments.kshot",
    "SonantError": "errors",
    "Transcript": "recognition.transcript",
    "TranscriptStream": "recognition.streaming",
    "Tuning": "recognition.retuning",
    "Word": "recognition.transcript",
    "adapt": "experiments.adapting",
    "evaluate": "recognition.evaluation",
    "export": "recognition.exporting.exporter",
    "kshot": "experiments.kshot",
    "load": "recognition.recognizer",
    "resume": "training.launch",
    "train": "training.launch",
    "tune": "recognition.retuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sonant' has no attribute {name!r}")
    return getattr(import_module(f"sonant.{_HOMES[name]}"), name)
