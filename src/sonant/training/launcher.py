"""The rank that the command line asks for."""

from sonant.training.api import rank_from_env

__all__ = ["rank_from_env"]
