import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sonant
from sonant.audio.io import Audio
from sonant.recognition import inference
from sonant.recognition.inference import run_inference
from sonant.utils import parallel
from tests.helpers import speak

TEXTS = ["bad ab", "cad dc ab", "ab", "dc bad"]
CLIPS = [Audio(speak(text), 16_000) for text in TEXTS]


@pytest.fixture(scope="module")
def recognizer(trained):
    return sonant.load(trained)


@pytest.fixture
def clock(monkeypatch):
    """Short chunks, a spare core, and for each thread a clock that only the test advances."""

    class Clock(threading.local):
        seconds = 0.0

    clock = Clock()
    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds, monotonic=lambda: 0.0)
    monkeypatch.setattr(inference, "time", fake_time)
    monkeypatch.setattr(parallel, "spare_threads", lambda: 1)
    monkeypatch.setattr(inference, "_FIRST_CHUNK_SECONDS", 3.0)
    monkeypatch.setattr(inference, "_MAX_CHUNK_SECONDS", 3.0)
    return clock


def taking(seconds, clock, inputs):
    for source in inputs:
        assert threading.current_thread() is threading.main_thread()
        clock.seconds += seconds
        yield source


def is_in_background():
    return threading.current_thread() is not threading.main_thread()


def test_running_in_the_background_changes_no_result_and_no_order(recognizer, clock):
    long = Audio(np.concatenate([clip.samples for clip in CLIPS * 4]), 16_000)
    silence = Audio(np.zeros(16_000, np.float32), 16_000)
    inputs = [*CLIPS, b"not audio", long, silence, *CLIPS, b"not audio"] * 2

    def texts(inputs):
        return [getattr(result, "text", "error") for result in recognizer.transcribe_each(inputs)]

    one_by_one = [text for source in inputs for text in texts([source])]
    assert one_by_one[:5] == [*TEXTS, "error"]
    assert texts(taking(0.1, clock, inputs)) == one_by_one


@pytest.mark.parametrize(
    ("reading_seconds", "model_seconds", "overlaps"),
    [(0.01, 0.01, True), (0.01, 0.1, False), (5.0, 2.0, False)],
    ids=["a small model", "a model that needs every core", "too slow for Ctrl-C to wait for"],
)
def test_only_a_quick_model_runs_in_the_background(
    reading_seconds, model_seconds, overlaps, recognizer, clock
):
    def postprocess(_, durations):
        clock.seconds += model_seconds * len(durations)
        return [is_in_background()] * len(durations)

    inputs = taking(reading_seconds, clock, CLIPS * 4)
    results = run_inference(recognizer.model, inputs, None, postprocess)
    assert any(result.outputs[0] for result in results) == overlaps


def test_features_take_one_thread_and_a_background_model_the_others(recognizer, clock, monkeypatch):
    frontend, extract, counts = recognizer.model.frontend, recognizer.model.frontend.extract, []

    def counted_extract(signal):
        counts.append(("features", torch.get_num_threads()))
        return extract(signal)

    def postprocess(_, durations):
        if is_in_background():
            counts.append(("model", torch.get_num_threads()))
        return durations

    monkeypatch.setattr(frontend, "extract", counted_extract)
    monkeypatch.setattr(parallel, "spare_threads", lambda: 2)
    torch.set_num_threads(3)
    try:
        list(run_inference(recognizer.model, taking(0.1, clock, CLIPS * 3), None, postprocess))
    finally:
        torch.set_num_threads(1)
    assert set(counts) == {("features", 1), ("model", 2)}


def test_a_failure_in_the_background_reaches_the_caller(recognizer, clock):
    def postprocess(_, durations):
        if is_in_background():
            raise MemoryError
        return durations

    with pytest.raises(MemoryError):
        list(run_inference(recognizer.model, taking(0.1, clock, CLIPS * 3), None, postprocess))


def test_endless_inputs_are_read_only_a_little_ahead_and_leave_no_thread(recognizer, clock):
    def has_background_thread():
        return any(thread.name.startswith("model_") for thread in threading.enumerate())

    numbers = itertools.count()
    inputs = (CLIPS[number % len(CLIPS)] for number in numbers)
    results = recognizer.transcribe_each(taking(0.1, clock, inputs))
    assert [result.text for result in itertools.islice(results, 12)] == TEXTS * 3
    assert has_background_thread()
    results.close()
    assert next(numbers) <= 12 + 2 * len(CLIPS) and not has_background_thread()


def test_silent_inputs_do_not_pile_up_behind_an_unfinished_one(recognizer, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_PENDING_INPUTS", 5)
    silences = iter([Audio(np.zeros(160, np.float32), 16_000)] * 20)
    assert next(recognizer.transcribe_each(itertools.chain(CLIPS[:1], silences))).text == TEXTS[0]
    assert len(list(silences)) == 16
