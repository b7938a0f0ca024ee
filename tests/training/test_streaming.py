"""Whole runs of models that stream."""

import gc
import sys
import tracemalloc

import pytest

import sonant
from sonant.cli.main import run as command
from sonant.model.model import Model
from tests.helpers import ROOT, events, recipe, speak, speak_long, streamed, train, write_text

SMALL = {"model.heads.attention.decoder.width": 32}


@pytest.fixture(scope="module")
def mocha(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("run"), SMALL, preset="mocha", updates=600)


@pytest.mark.parametrize("chunk", [0.12, None, 0])
def test_one_model_has_learned_several_chunks_and_whole_utterances(streaming, corpus, chunk):
    assert sonant.evaluate(sonant.load(streaming, chunk_seconds=chunk), corpus).wer <= 5


@pytest.mark.parametrize("options", [{"greedy": True}, {"beam": 4}], ids=str)
def test_mocha_has_learned_to_write_promptly(mocha, trained, corpus, options):
    recognizer = sonant.load(mocha, **options)
    result = sonant.evaluate(recognizer, corpus, stream=True, aligner=sonant.load(trained))
    assert result.wer <= 15 and result.wer == sonant.evaluate(recognizer, corpus).wer
    assert result.word_ends == "aligner" and result.delay_median_seconds < 0.4


def test_words_come_while_they_are_said_and_a_pause_makes_them_final(streaming, tmp_path):
    samples, starts = speak_long([["cad", "ab", "dc"], ["bad"]], pause=1.5)
    recognizer = sonant.load(
        streaming, lexicon=write_text(tmp_path / "w", "cad", "ab", "dc", "bad")
    )
    results = streamed(recognizer, samples[: round(16_000 * (starts[-1] + 0.4))])
    first, last = (one for one in results if one.is_final)
    assert (first.text, last.text) == ("cad ab dc", "bad") and first.duration < starts[-1]
    assert [one.start for one in first.words + last.words] == pytest.approx(starts, abs=0.2)
    assert next(one.duration for one in results if one.text.startswith("cad")) < starts[2]


def test_a_stream_keeps_nothing_of_past_utterances(streaming):
    stream, (samples, _) = sonant.load(streaming).stream(), speak_long([["cad"]] * 10, pause=1)
    stream.feed(samples)
    tracemalloc.start()
    held = []
    for _ in range(4):
        assert sum(one.is_final for one in stream.feed(samples)) == 10
        gc.collect()
        sys._clear_type_cache()  # Python keeps up to 4,096 of the names that numba looks up.
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[0] < 20_000


def test_each_batch_draws_its_chunk(corpus, tmp_path, monkeypatch):
    drawn, forward = set(), Model.forward
    monkeypatch.setattr(
        Model, "forward", lambda *given, **more: drawn.add(given[3:4]) or forward(*given, **more)
    )
    train(corpus, tmp_path, {"chunk_seconds": [0.1, 0]}, preset="streaming", updates=12)
    assert drawn == {(0.1,), (0,), ()}
    with pytest.raises(sonant.SonantError, match="normalise: running"):
        recipe({"chunk_seconds": [0.1]})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/mocha/*")), ids=lambda one: one.stem)
def test_each_example_trains_and_streams(path, corpus, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(["align", str(trained.path), f"{corpus}:train", "--out", "words.ctm"])
    run = train(corpus, tmp_path / "run", SMALL, config=path, updates=6)
    assert all(line["gradient_norm"] > 0 and not line["skipped"] for line in events(run, "train"))
    assert all(one.duration > 0 for one in streamed(sonant.load(run), speak("cad")))


def test_a_run_that_starts_from_it_streams_too(streaming, corpus, tmp_path):
    run = train(corpus, tmp_path, {"optimizer.lr": 1e-4}, init=streaming, updates=2)
    assert streamed(sonant.load(run), speak("cad"))[-1].text == "cad"
