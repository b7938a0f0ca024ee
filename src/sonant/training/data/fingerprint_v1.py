"""Recognising the data of a run that began before damaged audio was left out.

Such a run's fingerprint covers what could be decoded of each damaged recording. It also had some
MP3 files decoded by libsndfile, whose samples differ from FFmpeg's in their last digit. Among a few
thousand clips, that is enough to change a checksum.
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
from sonant.training.data.datasets import validate_signal
from sonant.training.data.splits import Dataset

_MP3_TAIL_BYTES = 512
_OVERSHOOT_SECONDS = 0.5
_MP3_BYTE_COUNT = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")


def dataset_digest_v1(dataset: Dataset, most_utterances: int | None) -> str:
    """The digest that such a run would have stored for a data set that is now loaded."""
    checksums = dict(islice(_checksums_v1(dataset), most_utterances))
    kept = [utterance for utterance in dataset.utterances if utterance.id in checksums]
    return dataset_digest((utterance, checksums[utterance.id]) for utterance in kept)


def _checksums_v1(dataset: Dataset) -> Iterator[tuple[str, int]]:
    """In the order in which a data set is read, since only the first may be wanted."""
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
    """Whether it is the start of an MP3 file that is no longer than its first frame says, or a
    segment of an Ogg file that libsndfile cannot read whole."""
    with suppress(AudioError, OSError), span.source.open() as file:
        if (head := file.read(10)).startswith(b"OggS"):
            return span.duration is not None and cached_scan(file, scan_ogg).needs_ffmpeg
        tag_bytes = sum(byte << 7 * (3 - at) for at, byte in enumerate(head[6:])) + 10
        start = file.seek(tag_bytes if head.startswith(b"ID3") else 0)
        if not span.offset and (count := _MP3_BYTE_COUNT.search(file.read(64))):
            return file.seek(0, io.SEEK_END) - start - int.from_bytes(count[1]) <= _MP3_TAIL_BYTES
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
    """With no check for damage."""
    import av

    options, to_float = {"protocol_whitelist": "none"}, av.AudioResampler("fltp")
    with suppress(av.FFmpegError, ValueError, IndexError), span.source.open() as file:
        with av.open(
            cast(BinaryIO, CFileAdapter(file)), "r", container_options=options
        ) as container:
            frames = [to_float.resample(frame)[0] for frame in container.decode(audio=0)]
        samples = np.concatenate([frame.to_ndarray().T for frame in frames], dtype=np.float32)
        start, count = _sample_range(span, frames[0].sample_rate, len(samples))
        return _as_audio(span, samples[start : start + count], frames[0].sample_rate)
    return None


def _sample_range(span: AudioSpan, rate: int, length: int) -> tuple[int, int]:
    """The span's first sample, and how many it has."""
    count = length if span.duration is None else round(span.duration * span.speed * rate)
    return round(span.offset * span.speed * rate), count


def _as_audio(span: AudioSpan, samples: Samples, rate: int) -> Audio | None:
    """`None` if the span was refused for ending after its recording."""
    channels = samples.T if span.channel is None else samples.T[span.channel, None]
    audio = Audio.from_channels(channels, round(rate * span.speed))
    return audio if audio.seconds >= (span.duration or 0) - _OVERSHOOT_SECONDS else None


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """libsndfile's MP3 library prints there. Training has not started, so nothing else does."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
