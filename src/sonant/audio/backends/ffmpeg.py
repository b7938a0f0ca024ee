"""Decoding MP3, M4A, video and all other formats with FFmpeg's libraries, through PyAV."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import av
import numpy as np

from sonant.audio.backends import base
from sonant.audio.backends.base import Damage, NotAudioError, SampleBlock

_OPTIONS = {
    "protocol_whitelist": "none",  # A playlist must not lead to another file or a URL.
    "ignore_length": "1",  # A WAV file comes here if its header states too little.
    "fflags": "+sortdts",  # Follow an AVI file's index, which alone keeps time across damage.
}
_ERRORS = av.FFmpegError, OSError, IndexError, ValueError
_SEEKS_EXACTLY = ("mov", "matroska", "ogg", "mp3")
"""The formats in which seeking is exact. This and the next lists hold prefixes of their names."""
_HAS_AUDIO_LENGTH = ("mov", "flac", "aiff", "nistsphere", "wv")
"""The formats whose header states the duration of the audio stream."""
_HAS_FILE_LENGTH = ("matroska", "flv")
"""The formats whose header states only the duration of the whole file."""
_FLAGS_CUT_PACKETS = ("mpeg", "caf")
"""The formats in which FFmpeg marks a truncated packet as corrupt."""
_HAS_CHECKSUMS = ("flac", "wavpack", "tta")
"""The codecs that have checksums."""
_PREROLL_SECONDS = 1.0
"""A lossy codec needs this much audio before the start in order to settle."""
_JITTER_SECONDS = 0.1
"""Timestamps that are off by less than this are taken to be imprecise."""
_MAX_GAP_SECONDS = 600.0
"""After a larger jump, the clock is taken to have been reset."""
_VIDEO_FRAME_SECONDS = 1.0
"""The longest that a final video frame may be shown without stating its duration."""
_FRAMING_BYTES = 256
"""The most bytes that lie between two packets of an intact Matroska file."""
_MAX_READ_ERRORS = 100
_LAST_PACKETS = 8
"""How many of the final packets are checked for the mark of truncation."""
_FIFO_SAMPLES = 1 << 15
_UNKNOWN_AVI_FRAMES = 1 << 30
"""An AVI frame count of at least this is a placeholder."""


class FfmpegDecoder:
    """An `AudioDecoder` for the first audio stream of any file that FFmpeg can read."""

    num_samples: int | None = None
    is_truncated = False
    """Set by the caller, if a scan of the file's structure shows that it is truncated."""

    def __init__(self, file: BinaryIO, format_name: str | None = None) -> None:
        source = base.CFileAdapter(file, base.path_of(file) or "")
        try:
            self._container = av.open(
                source, "r", format_name, container_options=_OPTIONS, metadata_errors="ignore"
            )
            self._stream = self._container.streams.audio[0]
        except _ERRORS:
            raise NotAudioError from None
        codec = self._stream.codec_context
        if not (codec and codec.sample_rate and codec.layout.nb_channels):
            raise NotAudioError
        if codec.name in _HAS_CHECKSUMS:
            codec.options = {"err_detect": "crccheck+explode"}
        self.format_name: str = self._container.format.name
        self.is_mp3 = self.format_name in ("mp3", "wav") and codec.name.startswith("mp3")
        """In MP3, tags also cause decoding errors, so only `scan_mpeg` can find real damage."""
        self.sample_rate: int = codec.sample_rate
        self.channels: int = codec.layout.nb_channels
        self._layout = codec.layout
        self._start_pts = self._stream.start_time or 0
        self._time_base = float(self._stream.time_base or 0)
        self._resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}
        self._latest_seconds = 0.0
        """The latest end time of any packet that has been read, from any stream."""

    def close(self) -> None:
        """Close the container."""
        self._container.close()

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        """Yield the samples from about `start` on, with a `Damage` wherever audio is lost.

        Consecutive frames are converted together, which takes half as long as one by one.
        """
        fifo, position = av.AudioFifo(), 0
        for item in self._timed_frames(start):
            if not isinstance(item, Damage) and item[0] == position + fifo.samples:
                frame_start, frame = item
                if fifo.samples < _FIFO_SAMPLES and not position < stop <= frame_start:
                    with suppress(ValueError):  # It differs in its rate, channels or format.
                        fifo.write(frame)
                        continue
            yield from self._drain(fifo, position)
            fifo = av.AudioFifo()
            if isinstance(item, Damage):
                yield item
            else:
                position, frame = item
                fifo.write(frame)
        yield from self._drain(fifo, position)

    def _drain(self, fifo: av.AudioFifo, position: int) -> Iterator[SampleBlock]:
        for frame in self._convert(fifo.read()):
            yield SampleBlock(position, np.asarray(frame.to_ndarray().T, np.float32))

    def _timed_frames(self, start: int) -> Iterator[tuple[int, av.AudioFrame] | Damage]:
        """Yield each decoded frame with its position in samples.

        Positions come from counting samples. Timestamps are used only after a seek, an error or a
        jump; `drift` is how far they have wandered from the count.
        """
        did_seek = self._seek(start / self.sample_rate - _PREROLL_SECONDS)
        position = drift = 0
        has_begun = is_damaged = False
        last_packets = deque[Any](maxlen=_LAST_PACKETS)
        for packet, follows_junk in self._packets():
            last_packets.append(packet)
            try:
                frames = packet.decode()
                timestamp = frames[0].pts if frames else None
                if frames and frames[0].sample_rate != self.sample_rate:
                    frames = [new for frame in frames for new in self._convert(frame)]
            except (*_ERRORS, NotAudioError):
                is_damaged = True
                continue
            if not frames:
                continue
            jump = 0
            if timestamp is not None:
                stamp = round((timestamp - self._start_pts) * self._time_base * self.sample_rate)
                jump, drift = stamp - position - drift, stamp - position
            is_gap = _JITTER_SECONDS < jump / self.sample_rate < _MAX_GAP_SECONDS
            if did_seek and not has_begun:
                position, drift, is_damaged = jump, 0, jump > start
            elif is_gap or (is_damaged and 0 < jump / self.sample_rate <= _JITTER_SECONDS):
                position, drift = position + jump, drift - jump
                is_damaged |= has_begun and follows_junk
            # A stream that was cut from a longer one may well start with a broken packet.
            if is_damaged and (has_begun or is_gap or did_seek) and not self.is_mp3:
                yield Damage()
            has_begun, is_damaged = True, False
            for frame in frames:
                frame.pts = None  # Otherwise the FIFO insists on contiguous timestamps.
                yield position, frame
                position += frame.samples
        if not (has_begun or did_seek):
            raise NotAudioError
        if self.format_name.startswith(_FLAGS_CUT_PACKETS):
            is_damaged |= any(packet.is_corrupt for packet in last_packets)
        damage = self._damage_at_end(position, is_damaged and not self.is_mp3)
        if damage:
            yield damage

    def _seek(self, seconds: float) -> bool:
        """Seek to `seconds` if the format can do so exactly, and return whether it did."""
        if seconds > 0 and self._time_base and self.format_name.startswith(_SEEKS_EXACTLY):
            with suppress(av.FFmpegError, OverflowError):
                pts = self._start_pts + int(seconds / self._time_base)
                self._container.seek(pts, stream=self._stream)
                return True
        return False

    def _packets(self) -> Iterator[tuple[Any, bool]]:
        """Yield each audio packet, and whether FFmpeg may have skipped bad bytes to reach it.

        If it has not, a jump in time is a pause, such as a browser leaves in a recording.
        """
        is_matroska = self.format_name.startswith("matroska")
        may_skip = not self.format_name.startswith(("mov", "matroska"))
        states_length = self.format_name.startswith(_HAS_FILE_LENGTH)
        end_byte, follows_junk = 0, may_skip
        for _ in range(_MAX_READ_ERRORS):
            with suppress(*_ERRORS):
                for packet in self._container.demux():
                    if states_length and packet.pts is not None:
                        end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                        self._latest_seconds = max(self._latest_seconds, end)
                    if is_matroska and packet.pos:
                        follows_junk |= packet.pos - end_byte > _FRAMING_BYTES and end_byte > 0
                        end_byte = max(end_byte, packet.pos) + packet.size
                    if packet.stream is self._stream:
                        yield packet, follows_junk
                        follows_junk = may_skip
                return
            follows_junk = True

    def _convert(self, frame: av.AudioFrame | None) -> list[av.AudioFrame]:
        """Convert a frame to floats, at the stream's initial sample rate and channel layout.

        Concatenated files may change both along the way.
        """
        if frame is None:
            return []
        key = frame.format.name, frame.layout.name, frame.sample_rate
        try:
            if key not in self._resamplers:
                self._resamplers[key] = av.AudioResampler("fltp", self._layout, self.sample_rate)
            frame.pts = None
            return self._resamplers[key].resample(frame)
        except _ERRORS:
            raise NotAudioError from None

    def _damage_at_end(self, position: int, ends_in_error: bool) -> Damage | None:
        """Detect truncation, by comparing `position` with the length that the header states."""
        stream, name = self._stream, self.format_name
        reached, stated = position / self.sample_rate, None
        slack = (
            base.LENGTH_SLACK_SECONDS + (stream.codec_context.frame_size or 0) / self.sample_rate
        )
        if name.startswith(_HAS_AUDIO_LENGTH) and stream.duration:
            stated = stream.duration * self._time_base
        elif name == "avi" and stream.frames < _UNKNOWN_AVI_FRAMES:
            # FFmpeg scales the duration down to the size of the file.
            stated, slack = stream.frames * self._time_base, slack + _JITTER_SECONDS
        elif name.startswith(_HAS_FILE_LENGTH) and not stream.duration:
            stated, reached = (self._container.duration or 0) / av.time_base, self._latest_seconds
            slack += _VIDEO_FRAME_SECONDS if self._container.streams.video else _JITTER_SECONDS
        if stated and reached < stated - (base.LENGTH_SLACK_SECONDS if ends_in_error else slack):
            return Damage(round(stated * self.sample_rate))
        return Damage() if self.is_truncated or (ends_in_error and not stated) else None
