import contextlib
import io
import json
import queue
import sys
import types

import pytest
import soundfile

from tests.helpers import speak, speak_long

SAMPLES, _ = speak_long([["cad", "ab"], ["dc"]], pause=1.5)


def pcm(samples):
    return (samples * 32767).astype("<i2").tobytes()


@pytest.fixture
def pipe(monkeypatch):
    def give(content):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))

    return give


def test_a_file_gives_what_it_does_whole_and_a_bad_one_is_reported(sonant, streaming):
    soundfile.write("a.wav", SAMPLES, 16_000)
    whole = sonant("transcribe", streaming.path, "a.wav", "--format", "srt")
    assert sonant("transcribe", streaming.path, "a.wav", "--format", "srt", "--stream") == whole
    with open("b.wav", "w") as file:
        file.write("no audio")
    status, out, err = sonant("transcribe", streaming.path, "b.wav", "a.wav", "--stream")
    assert status == 2 and "b.wav" in err and out.endswith("cad ab dc\n")


def test_standard_input_gives_a_line_for_each_utterance_or_each_change(sonant, streaming, pipe):
    pipe(pcm(SAMPLES))
    assert sonant("transcribe", streaming.path, "-", "--stream")[:2] == (0, "cad ab\ndc\n")
    pipe(pcm(speak("cad ab dc", 44_100)))
    _, out, _ = sonant("transcribe", streaming.path, "--stream", "--partial", "--rate", 44_100, "-")
    *partials, final = map(json.loads, out.splitlines())
    assert partials and not any(partial["is_final"] for partial in partials)
    assert (final["text"], final["is_final"]) == ("cad ab dc", True)


def test_a_microphone_is_heard_until_ctrl_c(sonant, streaming, monkeypatch):
    class Interrupted(queue.SimpleQueue):
        def get(self, timeout):
            if self.empty():
                raise KeyboardInterrupt
            return super().get()

    def record(rate, size, callback, **_):
        callback(
            pcm(speak("cad ab", rate)), size, None, types.SimpleNamespace(input_overflow=False)
        )
        return contextlib.nullcontext()

    fake = types.SimpleNamespace(RawInputStream=record, PortAudioError=OSError)
    fake.query_devices = lambda kind: {"default_samplerate": 48_000.0}
    monkeypatch.setitem(sys.modules, "sounddevice", fake)
    monkeypatch.setattr(
        "sonant.audio.streaming.queue",
        types.SimpleNamespace(SimpleQueue=Interrupted, Empty=queue.Empty),
    )
    assert sonant("transcribe", streaming.path, "--microphone")[:2] == (0, "cad ab\n")
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert "[microphone]" in sonant("transcribe", streaming.path, "--microphone")[2]


def test_eval_adds_the_delay(sonant, streaming, trained, corpus):
    arguments = ["eval", streaming.path, corpus, "--stream", "--aligner", trained.path]
    result = json.loads(sonant(*arguments, "--json")[1])
    assert result["delay_median_seconds"] <= result["delay_p90_seconds"] < 0.6
    assert result["look_ahead_seconds"] <= 0.32 and result["delay_words"] > 15
    assert "at the 90th" in sonant(*arguments[:4])[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.wav", "--partial"], "needs --stream"),
        (["-", "--stream"], "--preset streaming"),
        (["-", "--chunk", "0.2", "--stream"], "--preset streaming"),
        (["a.wav", "--microphone"], "must be the only input"),
        (["a.wav", "--stream", "--rate", "8000"], "only for standard input"),
        (["-", "--stream", "--partial", "--format", "srt"], "lines of JSON"),
    ],
)
def test_mistakes_are_explained(sonant, trained, arguments, message):
    status, _, err = sonant("transcribe", trained.path, *arguments)
    assert status == 2 and message in " ".join(err.split())
