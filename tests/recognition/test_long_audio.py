import itertools

import numpy as np
import pytest
import soundfile
from rapidfuzz.distance import Levenshtein

import sonant
from sonant.audio.io import Audio, AudioSpan, read_blocks, read_signal
from sonant.audio.segmentation import VadSegmenter
from sonant.recognition.inference import SegmentOutputs, merge_segments
from sonant.recognition.transcript import Transcript, Word
from tests.helpers import random_sentences, speak, speak_long


def assert_in_order(transcript):
    times = [0, *(time for word in transcript.words for time in (word.start, word.end))]
    assert [*times, transcript.duration] == sorted([*times, transcript.duration])


@pytest.mark.parametrize("pause", [0, 1.5])
def test_a_long_recording_loses_and_doubles_no_word(trained, tmp_path, pause):
    samples, starts = speak_long(sentences := random_sentences(150), pause)
    soundfile.write(tmp_path / "long.flac", samples, 16_000)
    transcript = sonant.load(trained).transcribe(tmp_path / "long.flac")
    ref_words, hyp_words = list(itertools.chain(*sentences)), transcript.words
    letters, expected = "".join(word.word for word in hyp_words), "".join(ref_words)
    # The model may misrecognise one letter of 700, but no word is a single letter except "a".
    assert Levenshtein.distance(letters, expected) <= 1 and letters.count("a") == expected.count(
        "a"
    )
    if pause:  # Without, the model runs a few sentences together.
        assert [word.start for word in hyp_words] == pytest.approx(starts, abs=0.25)
    assert transcript.duration == len(samples) / 16_000 > 140
    assert_in_order(transcript)


@pytest.mark.parametrize("suffix", ["wav", "ogg"])
def test_blocks_join_up_to_the_whole(tmp_path, suffix):
    soundfile.write(tmp_path / f"a.{suffix}", speak_long(random_sentences(4))[0], 16_000)
    span = AudioSpan.of(tmp_path / f"a.{suffix}")
    blocks = [block.samples for block in read_blocks(span, 9000)]
    assert len(blocks) > 3
    assert np.array_equal(np.concatenate(blocks), read_signal(span).samples)


def test_of_equal_pauses_the_one_where_the_voice_changes_is_cut():
    noise = np.random.default_rng(0).normal(0, 0.1, (30, 8000))
    noise[11:] = np.diff(noise[11:], prepend=0)
    noise[:, 5000:] *= 0.001
    pieces = list(
        VadSegmenter(iter([Audio(noise.reshape(-1).astype("float32"), 8000)]), piece_seconds=14)
    )
    assert any(abs(piece.start - 10.85) < 0.1 for piece in pieces)
    assert len(pieces) < 8


@pytest.mark.parametrize("sound", [0, 0.001, 0.5])
def test_a_long_recording_may_have_one_sound_or_none(sound):
    samples = (sound * np.sin(np.arange(8000 * 50))).astype("float32")
    samples[8000:16_000] *= 100
    pieces = list(VadSegmenter(iter([Audio(samples, 8000)]), piece_seconds=20))
    assert len(pieces) == bool(sound)


def test_sound_with_no_pause_is_covered_by_overlapping_windows_in_bounded_memory():
    time, read = np.arange(80_000) / 8000, []
    block = (np.sin(2000 * time) * (1.05 + np.sin(20 * np.pi * time))).astype("float32")
    blocks = (read.append(1) or Audio(block, 8000) for _ in range(60))
    spans = []
    for piece in VadSegmenter(blocks, piece_seconds=5):
        spans.append((piece.start, piece.start + piece.signal.seconds))
        assert 10 * len(read) - piece.start < 160
    assert (spans[0][0], spans[-1][1]) == pytest.approx((0, 600), abs=0.1)
    assert all(end - start <= 10.01 for start, end in spans)
    assert all(left[1] - right[0] > 2 for left, right in itertools.pairwise(spans))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("names", ["a", "abcdef"])
def test_overlaps_are_stitched_though_edges_are_wrong_and_times_differ(seed, names):
    rng = np.random.default_rng(seed)
    truth = [(str(rng.choice(list(names))), 0.5 * i + 0.1) for i in range(60)]
    segments = SegmentOutputs(30.0, [(start, start + 10.0) for start in (0, 5, 10, 15, 20)])
    for start, end in segments.spans:
        words = []
        for name, time in truth:
            if start <= time < end - 0.3:
                is_cut = (start and time - start < 0.6) or (end < 30 and end - time < 0.9)
                time += rng.uniform(-0.06, 0.06) - start
                words.append(Word("?" if is_cut else name, time, time + 0.3, 1))
        segments.outputs.append(Transcript(tuple(words), 10))
    assert merge_segments(segments).text.split() == [name for name, _ in truth]
    assert_in_order(merge_segments(segments))


def test_alternatives_of_a_long_recording_are_distinct_and_ranked(trained):
    recognizer = sonant.load(trained, search={"nbest": 4, "threshold": 40})
    best = recognizer.transcribe(speak_long(random_sentences(9))[0], sample_rate=16_000)
    scores = [hyp.score for hyp in (best, *best.alternatives)]
    assert len({hyp.text for hyp in (best, *best.alternatives)}) == 4
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(("loudness", "pieces"), [(0, 0), (0.3, 1)])
def test_steady_hiss_is_silence_unless_something_is_said_in_it(loudness, pieces):
    speech = loudness * speak("a a")
    hiss = np.random.default_rng(0).normal(0, 0.03, len(speech)).astype("float32")
    assert len(list(VadSegmenter(iter([Audio(speech + hiss, 16_000)]), piece_seconds=5))) == pieces
