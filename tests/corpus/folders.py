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


def described(corpus, root):
    """Return each utterance's text after the path of its recording, which must exist."""
    paths = [utt.audio.source.path for utt in corpus.utterances]
    assert all(path.is_file() for path in paths)
    names = [path.relative_to(root).as_posix() for path in paths]
    return list(zip(names, [utt.text for utt in corpus.utterances], strict=True))
