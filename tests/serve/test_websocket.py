"""The WebSocket."""

import io
import json

import pytest
import soundfile
import soxr
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import sonant
from tests.helpers import in_pieces, speak_long, with_punctuator

SAMPLES, _ = speak_long([["cad", "ab"], ["dc"]], pause=1)


def opened(server, query="", **options):
    return connect(f"ws{server.url[4:]}/v1/audio/stream?{query}", proxy=None, **options)


def raw(rate, subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(SAMPLES, 16_000, rate), rate, subtype, format="RAW")
    return file.getvalue()


@pytest.mark.parametrize(
    ("query", "rate", "subtype"),
    [("rate=44100", 44_100, "PCM_16"), ("encoding=mulaw", 8000, "ULAW")],
)
def test_pieces_of_any_size_give_the_words_of_the_file(serving, streaming, query, rate, subtype):
    content = raw(rate, subtype)
    with opened(serving(streaming), query) as socket:
        for piece in in_pieces(list(content)):
            socket.send(bytes(piece.tolist()))
        socket.send("end")
        first, *messages, last = map(json.loads, socket)
    form = {"samplerate": rate, "channels": 1, "format": "RAW", "subtype": subtype}
    samples, _ = soundfile.read(io.BytesIO(content), dtype="float32", **form)
    expected = sonant.load(streaming).transcribe(samples, sample_rate=rate)
    assert (first["type"], last["type"]) == ("ready", "done") and expected.words
    assert " ".join(item["text"] for item in messages if item["type"] == "final") == expected.text


def test_final_results_can_be_punctuated(serving, streaming, tmp_path):
    with opened(serving(with_punctuator(streaming, tmp_path)), "punctuate=true") as socket:
        socket.send(raw(16_000))
        socket.send("end")
        finals = [item["text"] for item in map(json.loads, socket) if item["type"] == "final"]
    assert finals == ["Cad ab.", "Dc?"]


def test_a_shutdown_sends_the_last_words(serving, streaming):
    with opened(server := serving(streaming)) as socket:
        socket.send(raw(16_000)[:44_000])
        assert [json.loads(socket.recv())["type"] for _ in range(2)] == ["ready", "partial"]
        server.should_exit = True
        *_, final, done = map(json.loads, socket)
    assert (final["type"], final["text"], done["type"]) == ("final", "cad ab", "done")


def test_mistakes_are_explained(serving, streaming, trained, monkeypatch):
    server = serving(streaming)
    monkeypatch.setattr("sonant.serve.guard.IDLE_SECONDS", 0.5)
    for target, query, sent, message in [
        (server, "rate=5", None, "sample rate of 5"),
        (server, "encoding=mp3", None, "pcm16"),
        (server, "punctuate=true", None, "has not learned capitals"),
        (server, "", "hello", "binary messages"),
        (server, "", b"RIFF....", "given a file"),
        (server, "", None, "No audio came"),
        (serving(trained), "", None, "--preset streaming"),
    ]:
        with opened(target, query) as socket:
            if sent:
                socket.send(sent)
            while (reply := json.loads(socket.recv()))["type"] == "ready":
                pass
            assert message in reply["error"]["message"]


def test_strangers_and_too_many_are_refused(serving, streaming, monkeypatch):
    server, key = serving(streaming, key="k"), {"additional_headers": {"Authorization": "Bearer k"}}
    monkeypatch.setattr("sonant.serve.guard.MAX_STREAMS", 1)
    with opened(server, subprotocols=["sonant", "key.6b"]) as socket:
        assert json.loads(socket.recv())["type"] == "ready"
        for options, status in (
            ({}, 401),
            (key | {"origin": "http://other.test"}, 403),
            (key, 429),
        ):
            with pytest.raises(InvalidStatus) as caught, opened(server, **options):
                pass
            assert caught.value.response.status_code == status
