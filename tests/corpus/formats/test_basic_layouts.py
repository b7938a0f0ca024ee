import json

import pytest

from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from tests.corpus.folders import lay_out
from tests.helpers import real_data


def listing(corpus):
    return [(utt.id, utt.text, utt.labels.get("speaker")) for utt in corpus.utterances]


@pytest.mark.parametrize(
    ("name", "train", "test", "speakers"),
    [
        ("an4", 948, 130, 74),
        ("fsdd", 2700, 300, 6),
        ("librispeech", 1519, 243, 28),
        ("speechocean762", 1375, 310, 125),
    ],
)
def test_real_corpora_are_read_as_they_lie(name, train, test, speakers):
    corpus = read_corpus(real_data(name), "train")
    assert (len(corpus.utterances), corpus.problems) == (train, [])
    assert len(read_corpus(f"{real_data(name)}:test").utterances) == test
    assert len({utt.labels["speaker"] for utt in corpus.utterances}) == speakers
    assert all(utt.text and "<" not in utt.text for utt in corpus.utterances)
    assert all(utt.audio.source.path.is_file() for utt in corpus.utterances)
    assert read_signal(corpus.utterances[0].audio).seconds > 0.1


def test_sphinx_pairs_by_id_and_drops_its_markup(tmp_path):
    files = {
        "etc/db_train.fileids": "s1/u1\ns1/u2\ns2/u3\n",
        "etc/db_train.transcription": "<s> open(2) ++UH++ it </s> (u1)\nshut <sil> it (u3)\n",
        "wav/s1/u1.sph": "",
    }
    corpus = read_corpus(lay_out(tmp_path, files))
    assert listing(corpus) == [("u1", "open it", "s1"), ("u3", "shut it", "s2")]
    assert corpus.utterances[0].audio.source.path == tmp_path / "wav/s1/u1.sph"
    assert [(problem.id, problem.where[-9:]) for problem in corpus.problems] == [
        ("u2", "fileids:2")
    ]


def test_librispeech_subsets_are_splits(tmp_path):
    files = {
        "train-clean-5/1/2/1-2.trans.txt": "1-2-0 OPEN IT\n",
        "train-other/3/4/3-4.trans.txt": "3-4-0 SHUT IT\n",
        "test-clean/5/6/5-6.trans.txt": "5-6-0 GO\n",
    }
    lay_out(tmp_path, files)
    assert listing(read_corpus(tmp_path, "train")) == [
        ("1-2-0", "OPEN IT", "1"),
        ("3-4-0", "SHUT IT", "3"),
    ]
    assert listing(read_corpus(f"{tmp_path}:train-other", "test")) == [("3-4-0", "SHUT IT", "3")]
    assert read_corpus(tmp_path / "test-clean", "valid").has_test_data
    with pytest.raises(SonantError, match=r"no 'tset' split.*test-clean"):
        read_corpus(f"{tmp_path}:tset")


def test_kaldi_segments_labels_and_faults(tmp_path):
    files = {
        "wav.scp": f"r1 my audio.wav\nr2 touch {tmp_path}/ran |\n",
        "segments": "a r1 0.5 2\nb r1 3 -1 1\nc r2 0 1\nd r1 2 1\ne r9 0 1\n",
        "text": "a open it\nb null\nf lost\n",
        "utt2spk": "a s1\nb s2\n",
        "spk2gender": "s1 f\n",
        "my audio.wav": "",
    }
    corpus = read_corpus(lay_out(tmp_path, files))
    first, second = corpus.utterances
    assert (first.text, first.labels) == ("open it", {"speaker": "s1", "gender": "f"})
    assert (first.audio.source.path.name, first.audio.offset, first.audio.duration) == (
        "my audio.wav",
        0.5,
        1.5,
    )
    assert (second.text, second.audio.duration, second.audio.channel) == ("null", None, 1)
    assert [problem.id for problem in corpus.problems] == ["c", "d", "e", "f"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'file_name,transcription,speaker\nx/a.wav,"Yes, ""go""",007\n'),
        ("a.csv", '\ufeffMy list\r\nPath;Sentence;Speaker\r\n;;\r\nx\\a.wav;"Yes, ""go""";007\r\n'),
        ("a.tsv", 'client_id\tpath\tsentence\n007\tx/a.wav\tYes, "go"\n'),
        ("a.json", '{"audio_filepath": "x/a.wav", "text": "Yes, \\"go\\"", "speaker": "007"}\n'),
    ],
)
def test_manifests_agree(tmp_path, name, content):
    corpus = read_corpus(lay_out(tmp_path, {name: content, "x/a.wav": ""}) / name)
    assert listing(corpus) == [("x/a", 'Yes, "go"', "007")]
    assert corpus.utterances[0].audio.source.path == tmp_path / "x/a.wav"


def test_a_duration_cuts_only_beside_an_offset(tmp_path):
    rows = [{"duration": 1}, {"offset": 2, "duration": 1.5}, {"start": 4, "end": 4.5}]
    text = "\n".join(json.dumps({"audio_filepath": "a.wav", **row}) for row in rows)
    corpus = read_corpus(lay_out(tmp_path, {"manifest.jsonl": text}))
    spans = [(utt.audio.offset, utt.audio.duration) for utt in corpus.utterances]
    assert spans == [(0, None), (2, 1.5), (4, 0.5)]


def test_bad_rows_are_problems_with_their_lines(tmp_path):
    text = (
        "path,text,offset\na.wav,fine,\nb.wav,one, two,3\n,no file,\nc.wav,x,soon\na.wav,again,\n"
    )
    corpus = read_corpus(lay_out(tmp_path, {"metadata.csv": text}))
    assert [utt.id for utt in corpus.utterances] == ["a"]
    assert [problem.where[-5:] for problem in corpus.problems] == [
        "csv:3",
        "csv:4",
        "csv:5",
        "csv:6",
    ]


def test_an_unclosed_quote_does_not_swallow_the_rows_after_it(tmp_path):
    lay_out(tmp_path, {"metadata.csv": 'path,text\na.wav,"open\nb.wav,shut\n'})
    with pytest.raises(SonantError, match=r"metadata\.csv:2: .*quot"):
        read_corpus(tmp_path)


def test_a_folder_of_manifests_is_split_by_their_names(tmp_path):
    lay_out(tmp_path, {f"{name}.csv": f"path,text\n{name}.wav,x\n" for name in ("train", "dev")})
    assert [utt.id for utt in read_corpus(tmp_path, "valid").utterances] == ["dev"]
    assert len(read_corpus(tmp_path).utterances) == 2
    with pytest.raises(SonantError, match="no 'test' split"):
        read_corpus(tmp_path, "test")
