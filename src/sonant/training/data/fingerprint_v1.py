"""The data fingerprint of version 1 runs, which is needed to resume them.

Those runs trained on whatever could be decoded of a damaged recording, so their fingerprints cover
it. They also decoded some MP3 files with libsndfile, whose samples differ from FFmpeg's in the last
digit. Among a few thousand clips, that is enough to change a checksum.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import BinaryIO, cast

import numpy as np
import soundfile

from sonant.audio.backends.base import CFileAdapter, cached_scan
from sonant.audio.backends.damage import scan_ogg
from sonant.audio.io import Audio, AudioSpan, Samples, read_signal
from sonant.audio.sources import AudioError, DamagedAudioError
from sonant.corpus.batch import audio_checksum, dataset_digest
from sonant.corpus.splits import sample_utterances
from sonant.training.config.sections import ValidationSettings
from sonant.training.data.datasets import validate_signal
from sonant.training.data.splits import Dataset, DataSplits

_MP3_TAIL_BYTES = 512  # An MP3 file may exceed its declared size by this much, for its tags.
_OVERSHOOT_SECONDS = 0.5  # A span may end this long after its recording does.
# The file's size, as the Xing or Info header in the first MP3 frame declares it.
_MP3_BYTE_COUNT = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")


def matches_fingerprint_v1(
    data: DataSplits, key: str, stored: str | None, validation: ValidationSettings
) -> bool:
    """Return whether `stored` is the version 1 digest of the set at `key`.

    It is tried for a run of any version, since the earliest version 2 runs stored it too.
    """
    dataset = data.datasets.get(key)
    if dataset is None or dataset.is_lazy:
        return False
    default_cap = validation.max_utterances if key.startswith("validation.") else None
    checksums = dict(islice(_checksums_v1(dataset), dataset.source.max_utterances or default_cap))
    kept = [utterance for utterance in dataset.utterances if utterance.id in checksums]
    return stored == dataset_digest((utterance, checksums[utterance.id]) for utterance in kept)


def _checksums_v1(dataset: Dataset) -> Iterator[tuple[str, int]]:
    """Yield each id and checksum in the order of loading, since a cap takes the first ones."""
    current = {example.utterance.id: example.checksum for example in dataset.examples}
    for utterance in sample_utterances(dataset.utterances, None):
        span = utterance.audio
        if utterance.id in current:
            audio = _read_with_libsndfile(span) if _has_changed_decoder(span) else None
            yield utterance.id, audio_checksum(audio) if audio else current[utterance.id]
        elif _is_damaged(span):
            audio = _read_with_libsndfile(span) or _read_with_ffmpeg(span)
            if audio and not validate_signal(dataset.source, utterance, audio):
                yield utterance.id, audio_checksum(audio)


def _is_damaged(span: AudioSpan) -> bool:
    try:
        read_signal(span)
    except AudioError as error:
        return isinstance(error, DamagedAudioError)
    return False


def _has_changed_decoder(span: AudioSpan) -> bool:
    """Return whether version 1 used libsndfile for a span that may go to FFmpeg.

    That is so for the start of an MP3 file that is no longer than its first frame declares, and for
    a segment of an Ogg file that libsndfile cannot read whole.
    """
    with suppress(AudioError, OSError), span.source.open() as file:
        header = file.read(10)
        if header.startswith(b"OggS"):
            return span.duration is not None and cached_scan(file, scan_ogg).needs_ffmpeg
        # An ID3 tag's header ends with its size, in four bytes of seven bits each.
        tag_bytes = sum(byte << 7 * (3 - i) for i, byte in enumerate(header[6:])) + 10
        start = file.seek(tag_bytes if header.startswith(b"ID3") else 0)
        match = _MP3_BYTE_COUNT.search(file.read(64))
        if match and not span.offset:
            return file.seek(0, io.SEEK_END) - start - int.from_bytes(match[1]) <= _MP3_TAIL_BYTES
    return False


def _read_with_libsndfile(span: AudioSpan) -> Audio | None:
    with (
        suppress(soundfile.SoundFileError),
        _suppress_stderr(),
        span.source.open() as file,
        soundfile.SoundFile(CFileAdapter(file)) as sound,
    ):
        if sound.format != "MP3" or _has_changed_decoder(span):
            start, count = _sample_range(span, sound.samplerate, sound.frames)
            sound.seek(min(start, sound.frames))
            return _as_audio(span, sound.read(count, "float32", always_2d=True), sound.samplerate)
    return None


def _read_with_ffmpeg(span: AudioSpan) -> Audio | None:
    """Decode what can be decoded, with no check for damage."""
    import av

    options, to_float = {"protocol_whitelist": "none"}, av.AudioResampler("fltp")
    with suppress(av.FFmpegError, ValueError, IndexError), span.source.open() as file:
        adapter = cast(BinaryIO, CFileAdapter(file))
        with av.open(adapter, "r", container_options=options) as container:
            frames = [to_float.resample(frame)[0] for frame in container.decode(audio=0)]
        samples = np.concatenate([frame.to_ndarray().T for frame in frames], dtype=np.float32)
        start, count = _sample_range(span, frames[0].sample_rate, len(samples))
        return _as_audio(span, samples[start : start + count], frames[0].sample_rate)
    return None


def _sample_range(span: AudioSpan, sample_rate: int, length: int) -> tuple[int, int]:
    """Return the span's first sample and its number of samples, in a file of this length."""
    count = length if span.duration is None else round(span.duration * span.speed * sample_rate)
    return round(span.offset * span.speed * sample_rate), count


def _as_audio(span: AudioSpan, samples: Samples, sample_rate: int) -> Audio | None:
    """Select the span's channel. Return `None` if the span ends after its recording does."""
    channels = samples.T if span.channel is None else samples.T[span.channel, None]
    audio = Audio.from_channels(channels, round(sample_rate * span.speed))
    return audio if audio.seconds >= (span.duration or 0) - _OVERSHOOT_SECONDS else None


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Silence libsndfile's MP3 library. Training has not started, so nothing else is printing."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
