"""Every line of a Kaldi folder is used or listed."""

from pathlib import Path

import pytest

from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.reader import read_corpus
from tests.corpus.folders import lay_out

FILES = {
    "wav.scp": "r a.wav\n",
    "segments": "a r 0 1\nb r 1 2\n",
    "text": "a open\nb shut\n",
    "utt2spk": "a ann\nb bo\n",
    "spk2gender": "ann f\nbo m\n",
}


def locations(problems):
    return [Path(problem.where).name for problem in problems]


@pytest.mark.parametrize(
    ("file", "line", "used", "errors", "skipped"),
    [
        ("wav.scp", "r a.wav", "ab", [], ["wav.scp:2"]),
        ("wav.scp", "other b.wav", "ab", [], ["wav.scp:2"]),
        ("segments", "a r 0 1", "ab", [], ["segments:3"]),
        ("segments", "a r 5 6", "b", ["segments:1", "segments:3"], []),
        ("segments", "c", "ab", ["segments:3"], []),
        ("text", "b shut", "ab", [], ["text:3"]),
        ("text", "b close", "a", ["segments:2", "text:3"], []),
        ("text", "c lost", "ab", ["text:3"], []),
        ("utt2spk", "c cy", "ab", [], ["utt2spk:3"]),
        ("utt2spk", "b ann", "a", ["segments:2", "utt2spk:3"], ["spk2gender:2"]),
        ("spk2gender", "cy f", "ab", [], ["spk2gender:3"]),
    ],
)
def test_one_more_line_is_listed(tmp_path, file, line, used, errors, skipped):
    corpus = read_corpus(lay_out(tmp_path, FILES | {file: FILES[file] + line}))
    assert "".join(utterance.id for utterance in corpus.utterances) == used
    assert (locations(corpus.problems), locations(corpus.skipped)) == (errors, skipped)


def test_a_recording_with_no_file_or_with_two_costs_only_itself(tmp_path):
    corpus = read_corpus(lay_out(tmp_path, {"wav.scp": "a\nb b.wav\nc c.wav\nb d.wav\n"}))
    assert [utterance.id for utterance in corpus.utterances] == ["c"]
    assert locations(corpus.problems) == ["wav.scp:1", "wav.scp:2", "wav.scp:4"]


def test_without_utt2spk_the_speakers_come_from_spk2utt(tmp_path):
    lay_out(tmp_path, {"wav.scp": "a a.wav\nb b.wav\n", "spk2utt": "ann a b\n"})
    assert [item.labels for item in read_corpus(tmp_path).utterances] == [{"speaker": "ann"}] * 2
    as_before = read_corpus(tmp_path, reading=ReadingV1())
    assert [item.labels for item in as_before.utterances] == [{}] * 2
