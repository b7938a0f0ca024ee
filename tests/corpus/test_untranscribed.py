"""Finding untranscribed audio and cutting it, checked against planted words and plain masks."""

import itertools
from dataclasses import replace

import numpy as np
import soundfile

from sonant.audio.io import AudioSpan
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.untranscribed import cut_at_pauses, find_untranscribed
from sonant.corpus.utterance import Utterance
from tests.helpers import LETTER_SECONDS, random_sentences, speak_long


def recording(path, samples):
    soundfile.write(path, samples, 16_000)
    return Utterance(path.stem, AudioSpan.of(path))


def times(utterances):
    return [(utt.audio.offset, utt.audio.offset + utt.audio.duration) for utt in utterances]


def test_each_word_lies_whole_in_one_piece_and_a_copy_is_cut_alike(tmp_path):
    sentences = random_sentences(30)
    samples, starts = speak_long(sentences)
    pieces, problems = cut_at_pauses([recording(tmp_path / "talk.wav", samples)], 3)
    assert not problems and len({piece.id for piece in pieces}) == len(pieces) > 8
    assert max(piece.audio.duration for piece in pieces) <= 6
    for word, start in zip(itertools.chain(*sentences), starts, strict=True):
        end = start + len(word) * LETTER_SECONDS
        assert sum(low <= start and end <= high for low, high in times(pieces)) == 1
    assert times(cut_at_pauses([recording(tmp_path / "copy.flac", samples)], 3)[0]) == times(pieces)


def test_audio_with_no_pause_is_cut_without_overlap(tmp_path):
    time = np.arange(30 * 16_000) / 16_000
    sound = np.sin(2000 * time) * (0.3 + 0.28 * np.sin(40 * time))
    spans = times(cut_at_pauses([recording(tmp_path / "drone.wav", sound)], 3)[0])
    assert len(spans) > 3
    assert all(abs(left[1] - right[0]) < 2e-3 for left, right in itertools.pairwise(spans))


def test_silent_and_unreadable_recordings_are_accounted_for(tmp_path):
    silent = recording(tmp_path / "silent.wav", np.zeros(20 * 16_000))
    missing = [Utterance(name, AudioSpan.of(tmp_path / name)) for name in ("a.wav", "b.wav")]
    found, problems = find_untranscribed([silent, *missing])
    assert len(found) == 3 and not problems
    pieces, problems = cut_at_pauses(found)
    assert not pieces and [problem.kind for problem in problems] == ["skipped", "error", "error"]


def test_only_what_nothing_else_covers_is_found(tmp_path):
    rng = np.random.default_rng(0)
    whole = recording(tmp_path / "talk.wav", rng.normal(0, 0.1, 40 * 16_000))
    for _ in range(20):
        spans = [(int(rng.integers(35)), int(rng.integers(1, 6))) for _ in range(8)]
        parts = [Utterance("", AudioSpan(whole.audio.source, *span), "a") for span in spans]
        listed = [whole, *parts[:4], replace(whole, text=" ")]
        found, problems = find_untranscribed(listed, exclude=AudioHasher()(parts[4:]))
        free = set(range(40)).difference(*(range(start, start + n) for start, n in spans))
        seconds = [t for start, end in times(found) for t in range(round(start), round(end))]
        assert seconds == sorted(free) and len(problems) == 1
