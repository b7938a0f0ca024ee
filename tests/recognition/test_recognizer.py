import io
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch

import sonant
from sonant.model.file_format import MODEL_FORMAT
from sonant.utils.tensor_file import TensorFileFormat
from tests.helpers import LETTER_SECONDS, PAUSE_SECONDS, make_corpus, speak, write_table


@pytest.fixture(scope="module")
def recognizer(trained):
    return sonant.load(trained)


def test_every_kind_of_input_gives_the_same_text(recognizer, tmp_path):
    samples, flac = speak("bad ab", 44_100), io.BytesIO()
    soundfile.write(tmp_path / "a.wav", np.stack([samples, samples], axis=1), 44_100)
    soundfile.write(flac, samples, 44_100, format="FLAC")
    inputs = [tmp_path / "a.wav", str(tmp_path / "a.wav"), flac.getvalue()]
    inputs += [samples, torch.from_numpy(samples), (samples * 9000).astype("int16")]
    assert [hyp.text for hyp in recognizer.transcribe(inputs, sample_rate=44_100)] == ["bad ab"] * 6
    with pytest.raises(sonant.SonantError, match="sample_rate"):
        recognizer.transcribe(samples)


def test_words_lie_where_they_were_spoken(recognizer):
    transcript = recognizer.transcribe(speak("cad dc ab"), sample_rate=16_000)
    assert transcript.text == "cad dc ab"
    start = PAUSE_SECONDS
    for word in transcript.words:
        end = start + len(word.word) * LETTER_SECONDS
        assert (word.start, word.end) == pytest.approx((start, end), abs=0.2)
        assert 0 <= word.start < word.end <= transcript.duration
        assert 0.3 < word.confidence <= 1
        start = end + PAUSE_SECONDS


@pytest.mark.parametrize("length", [0, 1, 16_000])
def test_silence_gives_no_words(recognizer, length):
    assert recognizer.transcribe(np.zeros(length), sample_rate=16_000).text == ""


def test_batching_and_sharing_between_threads_change_no_text(recognizer, corpus):
    files = sorted(corpus.glob("*.wav"))[:24]
    together = [hyp.text for hyp in recognizer.transcribe(files)]
    with ThreadPoolExecutor(4) as pool:
        assert [hyp.text for hyp in pool.map(recognizer.transcribe, files)] == together
    torch.set_num_threads(2)
    try:
        assert [hyp.text for hyp in recognizer.transcribe(files)] == together
    finally:
        torch.set_num_threads(1)


def test_a_model_file_stands_alone(trained, tmp_path):
    shutil.copy(trained.model_path, tmp_path / "alone.sonant")
    recognizer = sonant.load(tmp_path / "alone.sonant", head="intermediate", greedy=True)
    assert recognizer.transcribe(speak("ab dc"), sample_rate=16_000).text == "ab dc"
    with pytest.raises(sonant.SonantError, match="Did you mean 'ctc'"):
        sonant.load(trained, head="ctcc")


def test_other_files_are_refused_and_never_unpickled(trained, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "cut").write_bytes(trained.model_path.read_bytes()[:-10])
    TensorFileFormat("model", MODEL_FORMAT.version + 1).write(tmp_path / "newer", {}, {})
    for path, reason in [
        (tmp_path / "pickle", "not a sonant model"),
        (tmp_path / "cut", "damaged"),
        (tmp_path / "newer", "Upgrade"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "holds no model"),
        (next(trained.path.glob("checkpoints/state-*")), "is a checkpoint"),
    ]:
        with pytest.raises(sonant.SonantError, match=reason):
            sonant.load(path)
    assert not (tmp_path / "unpickled").exists()


def test_an_utterance_that_cannot_be_decoded_counts_as_deleted(recognizer, tmp_path):
    rows = make_corpus(tmp_path, 5)
    words = sum(len(row["text"].split()) for row in rows)
    rows += [{"file_name": "absent.wav", "text": "One, two."}, {"file_name": "", "text": "three"}]
    write_table(tmp_path / "metadata.csv", rows)
    result = sonant.evaluate(recognizer, tmp_path, include_training=True)
    assert (result.utterances, result.words, result.failed) == (7, words + 3, 2)
    assert result.wer == pytest.approx(300 / (words + 3))
