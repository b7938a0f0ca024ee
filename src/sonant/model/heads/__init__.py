"""The heads. Importing one registers it."""

from sonant.model import decoders  # noqa: F401 (they register their kinds)
from sonant.model.heads import asg, attention, classifier, contrastive, ctc, lm, transducer

__all__ = ["asg", "attention", "classifier", "contrastive", "ctc", "lm", "transducer"]
