"""The heads. Importing one registers it."""

from sonant.model.heads import asg, ctc

__all__ = ["asg", "ctc"]
