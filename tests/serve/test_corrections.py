"""Teaching a running server."""

import shutil
import subprocess
import sys

import httpx
import pytest
from safetensors.torch import load_file

import sonant
from sonant.audio.io import Audio
from sonant.corpus.reader import read_corpus
from sonant.serve.corrections import CorrectionStore
from tests.helpers import ROOT, eventually, speak, spoken_file


def teach(url, spoken, text=None, name="a.wav"):
    files, data = {"file": (name, spoken_file(spoken))}, {"text": spoken if text is None else text}
    return httpx.post(f"{url}/v1/corrections", files=files, data=data)


def transcribe(url, spoken):
    files = {"file": spoken_file(spoken)}
    return httpx.post(f"{url}/v1/audio/transcriptions", files=files, timeout=60).json()["text"]


def settled(url):
    def find():
        listed = httpx.get(f"{url}/v1/corrections", timeout=60).json()["data"]
        return not {"waiting", "learning"} & {item["status"] for item in listed} and listed

    return eventually(find)


def texts(folder):
    return [utt.text for utt in read_corpus(folder, None).utterances]


def test_it_learns_keeps_and_undoes(serving, trained, tmp_path):
    url = (server := serving(trained, corrections=tmp_path)).url
    before = transcribe(url, "dead")
    assert (
        teach(url, "dead", name="../../x.wav").status_code == teach(url, "cab").status_code == 202
    )
    assert texts(tmp_path) == ["dead", "cab"] and transcribe(url, "bad") == "bad"
    first, second = settled(url)
    assert (first["status"], second["status"], first["valid_wer_after"]) == (
        "learned",
        "learned",
        0,
    )
    assert first["heard_before"] == before != "dead" == transcribe(url, "dead")
    with pytest.raises(sonant.SonantError, match="another server"):
        serving(trained, corrections=tmp_path)
    server.stop()
    url = serving(trained, corrections=tmp_path).url
    assert transcribe(url, "dead") == "dead"
    httpx.delete(f"{url}/v1/corrections/1")
    assert [item["status"] for item in settled(url)] == ["undone", "learned"]
    assert transcribe(url, "dead") == before and texts(tmp_path) == ["cab"]


def test_what_cannot_be_learned_is_told(serving, trained, tmp_path, monkeypatch):
    assert teach(serving(trained).url, "a").status_code == 404
    url = serving(trained, corrections=tmp_path).url
    assert teach(url, "a", "?!").json()["error"]["param"] == "text"
    assert teach(url, "ab " * 200).status_code == 413
    assert httpx.delete(f"{url}/v1/corrections/1").status_code == 404
    teach(url, "a", "cad " * 30)
    [correction] = settled(url)
    assert correction["status"] == "refused" and "too short" in correction["reason"]
    assert correction["text"].startswith("cad") and (tmp_path / "audio/00001.flac").exists()
    with pytest.raises(sonant.SonantError, match="no rows"):
        texts(tmp_path)
    with pytest.raises(sonant.SonantError, match="something else"):
        serving(trained, corrections=tmp_path / "audio")


def test_a_kill_loses_no_acknowledged_correction(serving, trained, tmp_path):
    command = [sys.executable, "-m", "sonant", "serve", trained.path, "--port=0", "--threads=1"]
    learn = ["--learn", "--corrections", tmp_path]
    with subprocess.Popen([*command, *learn], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert teach(url, "dead").is_success and teach(url, "cab").is_success
            assert httpx.get(f"{url}/v1/corrections").json()["data"][0]["status"] == "learning"
        finally:
            process.kill()
    assert texts(tmp_path) == ["dead", "cab"]
    url = serving(trained, corrections=tmp_path).url
    assert {item["status"] for item in settled(url)} == {"learned"}
    assert transcribe(url, "dead") == "dead"


def test_a_folder_of_version_1_opens_and_is_learned_again_by_another_model(trained, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/corrections-v1", tmp_path / "own")
    history = CorrectionStore(folder, str(trained.path))
    history.close()
    assert [item.status for item in history.corrections] == ["waiting", "undone"]
    assert history.latest_model == str(trained.path) and texts(folder) == ["cab"]


def test_passing_failures_leave_nothing_stuck(serving, trained, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise sonant.SonantError("The disk is full.")

    url = (server := serving(trained, corrections=tmp_path)).url
    before, files = (
        transcribe(url, "dead"),
        {"file": Audio(speak("cab", 96_001), 96_001).encode("WAV")},
    )
    teach(url, "dead")
    assert settled(url)[0]["status"] == "learned"
    with monkeypatch.context() as patch:
        patch.setattr("sonant.serve.corrections.adapt", fail)
        assert httpx.post(f"{url}/v1/corrections", files=files, data={"text": "cab"}).is_success
        assert settled(url)[1]["status"] == "refused"
        patch.setattr(CorrectionStore, "commit", fail)
        assert httpx.delete(f"{url}/v1/corrections/1").is_error
    assert [item["status"] for item in settled(url)] == ["learned", "refused"]
    assert httpx.delete(f"{url}/v1/corrections/1").is_success
    assert [item["status"] for item in settled(url)] == ["undone", "learned"]
    assert transcribe(url, "dead") == before and not (tmp_path / "audio/00001.flac").exists()
    assert httpx.delete(f"{server.url}/v1/corrections/{'9' * 5000}").status_code == 404


def test_its_models_store_their_frozen_weights_once(serving, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.model.frozen_file.MIN_FROZEN_BYTES", 1)
    adapting = {"overrides": {"freeze": ["encoder.layer1"]}, "updates": 1, "tolerance": 100}
    url = serving(trained, corrections=tmp_path, adapting=adapting).url
    for text in ("dead", "cab"):
        teach(url, text)
    assert [item["status"] for item in settled(url)] == ["learned", "learned"]
    [frozen], models = tmp_path.glob("learning/frozen-*"), [*tmp_path.glob("learning/*.sonant")]
    assert len(models) == 2
    assert not any("encoder.layer1" in name for path in models for name in load_file(path))
    assert all(sonant.load(path).transcribe(spoken_file("bad")).text == "bad" for path in models)
    httpx.delete(f"{url}/v1/corrections/2")
    assert frozen.exists()
    httpx.delete(f"{url}/v1/corrections/1")
    assert not frozen.exists() and transcribe(url, "bad") == "bad"
