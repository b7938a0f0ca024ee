"""Readers for the layouts that a corpus can have on disk. Importing a module registers its formats.

- `folder`: recordings with transcripts or annotation files beside them.
- `manifest`: CSV, TSV, JSON, Excel and Parquet manifests, and wav2letter's list files. It finds a
  table's header with `tables`, and the meaning of its columns with `columns`.
- `standard_corpora`: Common Voice, FLEURS, OpenSLR, TIMIT, LibriSpeech and CMU Sphinx.
- `kaldi`, `lhotse`, `webdataset` and `label_studio`: the formats of those tools.
"""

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
