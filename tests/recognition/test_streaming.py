"""Live transcription, with untrained models whose every choice is a close one."""

import numpy as np
import pytest

import sonant
from tests.helpers import (
    PAUSE_SECONDS,
    STREAMING_ENCODERS,
    speak,
    speak_long,
    streamed,
    tiny_model,
    tiny_streaming,
)

SAMPLES, _ = speak_long([["cad", "ab"], ["dc", "a"]], pause=1)
MOCHA = {"kind": "lstm", "width": 16, "attention": {"kind": "mocha", "offset": 0.5}}
HEADS = {
    "ctc": "ctc",
    "asg": "asg",
    "transducer": {"kind": "transducer", "decoder": {"kind": "lstm", "width": 16}},
    "mocha": {"kind": "attention", "decoder": MOCHA},
    "attention": {"kind": "attention", "decoder": {"kind": "lstm", "width": 16}},
}


def timed(transcripts):
    return [(w.word, w.start, w.end) for transcript in transcripts for w in transcript.words]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("encoder", STREAMING_ENCODERS, ids=str)
def test_random_pieces_give_the_words_of_the_whole_file(encoder, head):
    model = tiny_streaming(encoder, HEADS[head])
    for options, rate in (({"greedy": True}, 16_000), ({"beam": 3}, 14_000)):
        recognizer = sonant.Recognizer(model, **options)
        finals = [result for result in streamed(recognizer, SAMPLES, rate) if result.is_final]
        offline = recognizer.transcribe(SAMPLES, sample_rate=rate)
        assert timed(finals) == timed([offline])
        confidences = [word.confidence for result in finals for word in result.words]
        assert confidences == pytest.approx([word.confidence for word in offline.words], abs=1e-3)
        assert confidences or "beam" in options


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_the_greedy_text_grows_into_the_final_one(head):
    recognizer = sonant.Recognizer(tiny_streaming(head=HEADS[head]), greedy=True)
    results = streamed(recognizer, SAMPLES[:16_000])
    assert len(results) > 1 and all(results[-1].text.startswith(result.text) for result in results)


def test_a_model_that_cannot_stream_names_a_preset_and_a_closed_stream_stays_closed():
    with pytest.raises(sonant.SonantError, match="--preset streaming"):
        sonant.Recognizer(tiny_model().eval()).stream()
    stream = sonant.Recognizer(tiny_streaming()).stream()
    assert stream.feed(b"") == stream.close() == stream.close() == []
    with pytest.raises(sonant.SonantError, match="closed"):
        stream.feed(np.zeros(10))


@pytest.mark.parametrize("silence", [0, 32_000])
def test_a_stream_that_ends_on_its_last_sound_keeps_the_end_of_the_word(streaming, silence):
    recognizer = sonant.load(streaming, greedy=True)
    for text in ("ab cad", "dc", "a bad", "cad ab"):
        samples = np.pad(speak(text)[: -round(PAUSE_SECONDS * 16_000)], (0, silence))
        last = streamed(recognizer, samples)[-1]
        assert last.text == recognizer.transcribe(samples, sample_rate=16_000).text == text
        assert last.is_final and last.words[-1].end <= len(samples) / 16_000


@pytest.mark.parametrize("rate", [8000, 16_000])
def test_buffering_samples_delays_no_result(rate):
    def run_stream(is_eager):
        stream, results = sonant.Recognizer(tiny_streaming()).stream(rate), []
        for piece in np.array_split(SAMPLES[:: 16_000 // rate], 900):
            stream._next_result_time *= not is_eager
            results += stream.feed(piece)
        return results

    assert run_stream(False) == run_stream(True) and any(
        result.is_final for result in run_stream(False)
    )
