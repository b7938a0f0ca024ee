"""The corpus formats. Importing a format's module registers it."""

from sonant.corpus.formats import (
    kaldi,
    label_studio,
    lhotse,
    manifest,
    standard_corpora,
    webdataset,
)
from sonant.corpus.formats.base import CorpusFormat

__all__ = ["kaldi", "label_studio", "lhotse", "manifest", "standard_corpora", "webdataset"]

# Specific formats are tried before general ones, and a plug-in's before all of these.
_DETECTION_ORDER = (
    "nemo-tarred sphinx kaldi librispeech timit common-voice-spontaneous common-voice "
    "label-studio openslr fleurs lhotse webdataset wav2letter manifest"
).split()
CorpusFormat.registry.sort(key=lambda entry: _DETECTION_ORDER.index(entry.name))
