"""Writing a folder of files for a test, and reading its transcripts back."""

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from tests.corpus.writers import CLIPS, encoded, put

WAV = encoded(CLIPS[0])


def lay_out(root, files):
    """Write each file under `root`. A file whose content is `None` is a short recording."""
    for name, content in files.items():
        put(root / name, WAV if content is None else content)
    return root


def texts(data, role=None, **options):
    return [item.text for item in read_corpus(data, role, Reading(**options)).utterances]
