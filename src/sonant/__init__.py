"""Turn recordings and transcripts into a speech recogniser.

The names in `__all__` and those in `sonant.extend` are the public surface. They load on
first use, so that `sonant --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sonant.adaptation.adapt import Adaptation, adapt
    from sonant.adaptation.kshot import Shots, kshot
    from sonant.corpus.options import Reading
    from sonant.evaluation.evaluate import Evaluation, evaluate
    from sonant.exporting import export
    from sonant.model.heads.asg import AsgLoss
    from sonant.recognition.recognizer import Recognizer, load
    from sonant.recognition.streaming import TranscriptStream
    from sonant.recognition.transcript import (
        AlignedWord,
        Alignment,
        LiveTranscript,
        Transcript,
        Word,
    )
    from sonant.recognition.tuning import Tuning, tune
    from sonant.training.api import resume, train
    from sonant.training.distill.api import distill
    from sonant.training.run_dir import Run
    from sonant.utils.errors import SonantError

__version__ = "0.2.0"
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
    "distill",
    "evaluate",
    "export",
    "kshot",
    "load",
    "resume",
    "train",
    "tune",
]

_HOMES = {
    "corpus.options": ["Reading"],
    "utils.errors": ["SonantError"],
    "adaptation.adapt": ["Adaptation", "adapt"],
    "adaptation.kshot": ["Shots", "kshot"],
    "model.heads.asg": ["AsgLoss"],
    "evaluation.evaluate": ["Evaluation", "evaluate"],
    "exporting": ["export"],
    "recognition.recognizer": ["Recognizer", "load"],
    "recognition.streaming": ["TranscriptStream"],
    "recognition.transcript": ["AlignedWord", "Alignment", "LiveTranscript", "Transcript", "Word"],
    "recognition.tuning": ["Tuning", "tune"],
    "training.api": ["resume", "train"],
    "training.distill.api": ["distill"],
    "training.run_dir": ["Run"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"sonant.{home}"), name)
    raise AttributeError(f"module 'sonant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
