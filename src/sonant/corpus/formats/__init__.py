"""The corpus formats. Importing one registers it, and the last registered is tried first."""

# isort: off
from sonant.corpus.formats import manifest, librispeech, kaldi, sphinx

__all__ = ["kaldi", "librispeech", "manifest", "sphinx"]
