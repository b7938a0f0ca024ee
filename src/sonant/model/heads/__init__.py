"""Heads: the output layers on top of the encoder, each with its targets and losses.

Importing a head registers its kind.
"""

from sonant.model import decoders  # noqa: F401 (they register their kinds)
from sonant.model.heads import asg, attention, classifier, contrastive, ctc, lm, transducer

__all__ = ["asg", "attention", "classifier", "contrastive", "ctc", "lm", "transducer"]
