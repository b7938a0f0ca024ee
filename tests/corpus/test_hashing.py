import tarfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.audio.io import AudioSpan
from sonant.audio.sources import ArchiveSource, FileSource
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.utterance import Utterance


def is_found(spans, among):
    hashes = [AudioHasher()(Utterance("", span) for span in side) for side in (spans, among)]
    return hashes[0].overlaps(hashes[1]).tolist()


@pytest.mark.parametrize("size", [3000, 900_000])
def test_a_recording_is_known_under_any_name_and_inside_an_archive(tmp_path, size):
    content = np.random.default_rng(0).bytes(size)
    other = content[: size // 3] + bytes(size // 3) + content[2 * (size // 3) :]
    for name, data in {"a.wav": content, "moved.wav": content, "other.wav": other}.items():
        (tmp_path / name).write_bytes(data)
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(tmp_path / "a.wav", "x.wav")
    with tarfile.open(tmp_path / "shard.tar") as archive:
        member = ArchiveSource(
            FileSource(str(tmp_path / "shard.tar")), archive.next().offset_data, size
        )
    spans = [AudioSpan.of(tmp_path / name) for name in ("moved.wav", "other.wav", "missing.wav")]
    trained = [AudioSpan.of(tmp_path / name) for name in ("a.wav", "gone.wav")]
    assert is_found([*spans, AudioSpan(member)], trained) == [True, False, False, True]


SPANS = st.lists(
    st.tuples(
        st.integers(0, 1), st.integers(0, 20), st.integers(1, 9), st.sampled_from([None, 0, 1])
    ),
    max_size=6,
)


@given(SPANS, SPANS)
def test_spans_are_the_same_speech_when_they_share_over_a_fifth(asked, known):
    def seconds(row):
        return set(range(row[1], row[1] + row[2]))

    def matches(a, b):
        is_heard = a[0] == b[0] and (a[3] == b[3] or None in (a[3], b[3]))
        return is_heard and 5 * len(seconds(a) & seconds(b)) > min(a[2], b[2])

    def spans(rows):
        return [AudioSpan(AudioSpan.of(bytes([row[0]])).source, *row[1:]) for row in rows]

    assert is_found(spans(asked), spans(known)) == [
        any(matches(a, b) for b in known) for a in asked
    ]


def test_a_whole_recording_holds_its_segments_at_any_speed():
    whole = AudioSpan.of(b"recording")
    segment, faster = (
        replace(whole, offset=start, duration=2, speed=s) for start, s in [(60, 1), (30, 2)]
    )
    assert is_found([whole, faster, replace(segment, offset=30)], [segment]) == [True, True, False]
    assert is_found([segment], [whole]) == [True]
