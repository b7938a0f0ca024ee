"""Live audio: reading PCM from a pipe or a microphone, resampling it, and endpointing.

Everything here gives the same result however the stream is divided into chunks. `Endpointer` is a
causal, energy-based voice activity detector (VAD) that works in steps of 10 ms.
"""

import math
import queue
import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.audio import io
from sonant.audio.io import Audio, Samples, Signal
from sonant.audio.segmentation import AudioSegment, max_segment_seconds
from sonant.audio.sources import AudioError
from sonant.audio.vad import STEP_SECONDS
from sonant.utils.console import log
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.seeds import derive_rng

DEFAULT_SAMPLE_RATE = 16_000
_MAX_CHANNELS = 8
_PIPE_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 24
_MIC_TIMEOUT_SECONDS = 10
_CONTAINER_MAGIC = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]\0|FORM|NIST_1A|RF64|\x1aE\xdf\xa3|....ftyp|\.snd|caff|#!AMR"
    rb"|\xff[\xe2-\xfb].{11,36}(Xing|Info)",
    re.DOTALL,
)
"""Matches the start of an audio file, which would be noise if it were read as raw samples."""
_CONVERT_HINT = "convert it with: ffmpeg -i FILE -f s16le -ac 1 -ar 16000 -"

_FILTER_HALF_WIDTH, _CUTOFF, _KAISER_BETA = 64, 0.955, 9.0
"""The resampling filter, which is like soxr's: flat to 91% of the band, and then −90 dB."""
_MAX_PHASES = 1024
"""The most filters in the polyphase bank. Finer fractions of a sample are rounded down."""

_BANDS_HZ = 250, 1500
"""The lower edges of the VAD's two bands.

Anything lower is rumble. In loud hiss, speech stands out only in the first band.
"""
_SMOOTHING = 0.25
"""The weight of each new step in the moving average of the power."""
_FLOOR_RISE_DB, _PEAK_FALL_DB = 0.03, 0.02
"""How fast the tracked noise floor may rise, and the tracked peak fall, in dB per step."""
_MIN_SNR_DB, _MAX_SNR_DB, _RANGE_FRACTION = 5.0, 12.0, 0.3
"""Speech is above the floor by this fraction of the range to the peak, within these bounds."""
_RANGE_DB = 45.0
"""Anything further below the peak is never speech."""
_COMFORT_NOISE_DB = 35.0
"""Comfort noise is at least this far below the peak."""
_WARMUP_STEPS = 50
"""Speech that is found this early may have been going on since the start."""
_MIN_PAUSE = 10
"""The shortest pause that can end an utterance, in steps."""
_MIN_MARGIN, _MAX_MARGIN = 5, 40
"""The bounds on how much of a pause is kept on each side of an utterance, in steps."""


class PcmReader:
    """Converts the chunks of a stream (16-bit bytes, or arrays) to mono float samples.

    Unlike `read_array_blocks`, it infers nothing from the values or the length of a chunk, since
    each chunk could then be interpreted differently.
    """

    def __init__(self, sample_rate: int, name: str = "The stream", channels: int = 1) -> None:
        """`name` is for error messages. Chunks of bytes have `channels` interleaved channels."""
        io.check_audio_limits(name, 0, 1, sample_rate)
        self._name, self._sample_rate, self._channels = name, sample_rate, channels
        self._leftover = b""  # The bytes of an incomplete sample.
        self._is_first = True
        self._mixer: io.StreamingDownmixer | None = None

    def __call__(self, chunk: object) -> Samples:
        if isinstance(chunk, bytes | bytearray | memoryview):
            data = self._leftover + bytes(chunk)
            if self._is_first and (data.startswith(b"RIFF") or _CONTAINER_MAGIC.match(data)):
                raise AudioError(self._name, "was given a file. Give it only the samples.")
            size = len(data) - len(data) % (2 * self._channels)
            chunk = np.frombuffer(data[:size], "<i2").reshape(-1, self._channels)
            self._leftover = data[size:]
        self._is_first = False
        array = np.asarray(chunk)
        is_float, shape = array.dtype.kind == "f", array.shape
        is_shaped = len(shape) == 1 or (len(shape) == 2 and 0 < shape[1] <= _MAX_CHANNELS)
        if not (is_shaped and (is_float or array.dtype == np.int16)):
            raise AudioError(
                self._name,
                f"was given a {type(chunk).__name__} of {array.dtype} with shape {shape}. Give it "
                "bytes, or floats or 16-bit integers shaped (samples) or (samples, channels).",
            )
        samples: Samples = array.astype(np.float32) / np.float32(1 if is_float else 32768)
        if not np.isfinite(samples).all():
            raise AudioError(self._name, "was given samples that are not numbers. Leave those out.")
        if samples.ndim == 1 or shape[1] == 1:
            return samples.reshape(-1)
        if not self._mixer or self._mixer.channels != shape[1]:
            self._mixer = io.StreamingDownmixer(self._sample_rate, shape[1])
        return self._mixer(samples)


def read_pipe(pipe: Any, sample_rate: int | None) -> Iterator[Audio]:
    """Yield little-endian 16-bit audio from a pipe, which may start with a WAV header."""
    name = "Standard input"
    channels, remaining = 1, math.inf
    if pipe.isatty():
        raise AudioError(name, "is the keyboard. Pipe audio into it, or use --microphone.")
    start = pipe.peek(64)
    if _CONTAINER_MAGIC.match(start):
        raise AudioError(
            name, f"is an audio file, not plain samples. Name the file, or {_CONVERT_HINT}"
        )
    if start.startswith(b"RIFF"):
        header_rate, channels, remaining = _read_wav_header(pipe, name)
        if sample_rate not in (None, header_rate):
            raise AudioError(name, f"says that its rate is {header_rate} Hz. Leave out --rate.")
        sample_rate = header_rate
    sample_rate = DEFAULT_SAMPLE_RATE if sample_rate is None else sample_rate
    read = PcmReader(sample_rate, name, channels)
    if not pipe.peek(1):
        raise AudioError(name, "is empty. Check the command that writes to it.")
    while chunk := pipe.read1(min(_PIPE_BYTES, remaining)):
        remaining -= len(chunk)
        yield Audio(read(chunk), sample_rate)


def _read_wav_header(pipe: Any, name: str) -> tuple[int, int, float]:
    """Read a WAV header, and return the sample rate, the channels and the bytes of audio.

    The `wave` module cannot be used, as it trusts sizes that the writer of a pipe cannot know.
    """
    pipe.read(12)
    fmt = b""
    while (head := pipe.read(8))[:4] != b"data":
        size = int.from_bytes(head[4:], "little")
        if len(head) < 8 or size > _MAX_HEADER_BYTES:
            raise AudioError(name, f"has a damaged WAV header. Name the file, or {_CONVERT_HINT}")
        content = pipe.read(size + size % 2)
        fmt = content if head[:4] == b"fmt " else fmt
    _, channels, sample_rate, _, _, bits = struct.unpack("<HHIIHH", fmt[:16].ljust(16, b"\0"))
    if bits != 16 or not 0 < channels <= _MAX_CHANNELS:
        reason = f"is not 16-bit audio of 1 to {_MAX_CHANNELS} channels."
        raise AudioError(name, f"{reason} Name the file, or {_CONVERT_HINT}")
    size = int.from_bytes(head[4:], "little")
    return sample_rate, channels, size if 0 < size < 0x7FFF0000 else math.inf


def read_microphone(sample_rate: int | None) -> Iterator[Audio]:
    """Yield audio from the default input device, at its own sample rate unless one is given."""
    try:
        sounddevice = import_extra("sounddevice", "microphone")
    except OSError as error:
        raise SonantError(f"{error}. Install it, for example as libportaudio2.") from None
    chunks: queue.SimpleQueue[tuple[bytes, bool]] = queue.SimpleQueue()

    def enqueue(samples: Any, _count: int, _time: object, status: Any) -> None:
        chunks.put((bytes(samples), status.input_overflow))

    try:
        if sample_rate is None:
            sample_rate = round(sounddevice.query_devices(kind="input")["default_samplerate"])
        read = PcmReader(sample_rate, "The microphone")
        block = sample_rate // 50  # 20 ms.
        with sounddevice.RawInputStream(
            sample_rate, block, channels=1, dtype="int16", callback=enqueue
        ):
            log.info("Listening. Press Ctrl-C to stop.")
            while True:
                chunk, has_gap = chunks.get(timeout=_MIC_TIMEOUT_SECONDS)
                if has_gap:
                    log.warning("Some audio was lost. Close other programs, or use --greedy.")
                yield Audio(read(chunk), sample_rate)
    except sounddevice.PortAudioError as error:
        advice = "Check that there is one and that this program may use it, or try another --rate."
        raise SonantError(f"The microphone cannot be opened ({error}). {advice}") from None
    except queue.Empty:
        log.warning("The microphone has stopped. Check that it is plugged in.")


@dataclass(frozen=True)
class ReceptiveField:
    """The inputs that one output depends on: its `stride`, and `left` and `right` context."""

    stride: int
    left: int = 0
    right: int = 0


class SlidingWindow:
    """Applies a function with a finite receptive field to a stream.

    Each call runs the function again on the left context and the new inputs, and returns only the
    outputs that are new and have all their right context.
    """

    def __init__(self, compute: Callable[[NDArray[Any]], NDArray[Any]], field: ReceptiveField):
        self._compute, self._field = compute, field
        self._buffer: list[NDArray[Any]] = []
        self._num_emitted = 0  # How many outputs for the buffered inputs were already returned.

    def __call__(self, inputs: NDArray[Any], is_last: bool) -> NDArray[Any]:
        field = self._field
        window = np.concatenate([*self._buffer, inputs])
        outputs = self._compute(window)
        ready = len(outputs) if is_last else max(len(window) - field.right, 0) // field.stride
        new_outputs = outputs[self._num_emitted : ready]
        self._num_emitted = min(ready, 1 + field.left // field.stride)
        self._buffer = [window[(ready - self._num_emitted) * field.stride :]]
        return new_outputs


class StreamingResampler:
    """A polyphase windowed-sinc resampler, whose only delay is half its filter's length.

    soxr's streaming resampler holds back up to 120 ms.
    """

    def __init__(self, in_rate: int, out_rate: int) -> None:
        in_rate = int(in_rate)  # Sound cards' libraries give their rates as floats.
        gcd = math.gcd(in_rate, out_rate)
        self._up, self._down = out_rate // gcd, in_rate // gcd
        bandwidth = min(out_rate / in_rate, 1)
        half = math.ceil(_FILTER_HALF_WIDTH / bandwidth) if in_rate != out_rate else 0
        self._half_width = half
        self.delay_seconds = half / in_rate
        phases = min(self._up, _MAX_PHASES)
        times = np.arange(1 - half, half + 1) - np.arange(phases)[:, None] / phases
        kaiser = np.i0(_KAISER_BETA * np.sqrt(1 - (times / max(half, 1)) ** 2))
        filters = np.sinc(_CUTOFF * bandwidth * times) * kaiser
        self._filters = (filters / filters.sum(axis=1, keepdims=True)).astype(np.float32)
        self._buffer: Samples = np.zeros(max(half - 1, 0), np.float32)
        self._offset = 0  # Where the next output's window starts in the buffer, in 1/up samples.

    def __call__(self, samples: Samples, is_last: bool) -> Samples:
        if not self._half_width:
            return samples
        from sonant.kernels.audio import polyphase_filter  # Importing numba takes a while.

        padding = np.zeros(self._half_width if is_last else 0, np.float32)
        inputs = np.concatenate([self._buffer, samples, padding])
        stop = (len(inputs) + 1 - 2 * self._half_width) * self._up
        starts, fractions = np.divmod(np.arange(self._offset, stop, self._down), self._up)
        consumed, self._offset = divmod(self._offset + len(starts) * self._down, self._up)
        self._buffer = inputs[consumed:]
        phases = fractions * len(self._filters) // self._up
        return polyphase_filter(inputs, starts, self._filters, phases)


class SpeechChunk(NamedTuple):
    """The next samples of an utterance, and whether they end it."""

    start: float
    """The start time of the whole utterance, in seconds."""
    audio: Audio
    is_last: bool


class _BandDetector:
    """Detects speech in one band, by comparing its power with its recent minimum and maximum."""

    def __init__(self) -> None:
        self._power, self._floor, self._peak, self._steps = 0.0, np.inf, -np.inf, 0

    def is_active(self, power: float) -> bool:
        """Take the power of the next step, and return whether it is speech."""
        self._steps += 1
        self._power += (power - self._power) * max(_SMOOTHING, 1 / self._steps)
        level = 10 * math.log10(self._power + 1e-20)
        floor = self._floor = min(level, self._floor + _FLOOR_RISE_DB if self._steps > 4 else level)
        peak = self._peak = max(level, self._peak - _PEAK_FALL_DB)
        if self._steps < _WARMUP_STEPS and peak - level > _MAX_SNR_DB:
            return True
        threshold = min(max(_RANGE_FRACTION * (peak - floor), _MIN_SNR_DB), _MAX_SNR_DB)
        return level > max(floor + threshold, peak - _RANGE_DB)


class _ComfortNoise:
    """Remembers the quietest recent step, in order to synthesise room noise that is like it."""

    def __init__(self, size: int) -> None:
        self._quietest: Samples = np.zeros(size, np.float32)
        self._power, self._limit, self._peak = 1.0, math.inf, 0.0
        self.pause_steps = 0
        """The number of consecutive steps that have held only room noise."""

    def update(self, step: Samples, power: float) -> None:
        self._limit *= 10 ** (_FLOOR_RISE_DB / 10)
        self._peak = max(power, self._peak * 10 ** (-_PEAK_FALL_DB / 10))
        if 0 < power < self._limit:
            self._quietest, self._power, self._limit = step, power, power
        snr = 10 ** (_MAX_SNR_DB / 10)
        is_room_noise = power < min(self._power * snr, self._peak / snr)
        self.pause_steps = self.pause_steps + 1 if is_room_noise else 0

    def generate(self, steps: int) -> Samples:
        """Generate noise that is well below the speech, even if there was no pause to copy."""
        size = len(self._quietest)
        centred = self._quietest - self._quietest.mean()
        response = centred * np.hanning(size) / math.sqrt(0.375 * size)  # Hann's mean square.
        white = derive_rng("room").standard_normal((steps + 1) * size - 1)
        noise = np.convolve(white, response, "valid")
        gain = min(math.sqrt(self._peak / self._power) * 10 ** (-_COMFORT_NOISE_DB / 20), 1)
        return (gain * noise).astype(np.float32)


class Endpointer:
    """Finds where utterances begin and end in a stream, and passes on their audio with a margin.

    A pause of `pause_seconds` ends an utterance. Once an utterance is longer than `piece_seconds`,
    ever shorter pauses end it, and eventually it is simply cut.
    """

    def __init__(self, in_rate: int, rate: int, piece_seconds: float, pause_seconds: float) -> None:
        """The input has the sample rate `in_rate`, and the output is resampled to `rate`."""
        self._resample, self._rate = StreamingResampler(in_rate, rate), rate
        self._step_samples = size = round(STEP_SECONDS * rate)
        self.delay_seconds = self._resample.delay_seconds + STEP_SECONDS
        """The longest time for which it holds speech back."""
        self._window = np.hanning(size + 2)[1:-1]
        self._edges = [round(min(hz, rate / 4) * size / rate) for hz in _BANDS_HZ]
        self._target_steps = round(piece_seconds / STEP_SECONDS)
        self._max_steps = round(max_segment_seconds(piece_seconds) / STEP_SECONDS)
        self._pause_steps = round(pause_seconds / STEP_SECONDS)
        self._margin = min(max(self._target_steps // 10, _MIN_MARGIN), _MAX_MARGIN)
        self._bands = [_BandDetector() for _ in _BANDS_HZ]
        self._noise = _ComfortNoise(size)
        self._leftover: Samples = np.zeros(0, np.float32)  # Less than a step.
        self._pending: deque[Samples] = deque()  # The latest steps, which may yet be passed on.
        self._accepted: list[Samples] = []  # The steps that the next chunk will hold.
        self._start: int | None = None  # The step at which the current utterance began.
        self._now = self._quiet_steps = self._sound_steps = 0

    def __call__(self, samples: Samples, is_last: bool = False) -> list[SpeechChunk]:
        """Take the next samples of the stream, and return the chunks of speech that are ready."""
        samples = np.concatenate([self._leftover, self._resample(samples, is_last)])
        count = len(samples) // self._step_samples
        steps, self._leftover = np.split(samples, [count * self._step_samples])
        chunks = list(self._process_steps(steps.reshape(count, -1))) if count else []
        if is_last and self._start is None and self._is_brief(len(self._pending)):
            self._start = self._now - len(self._pending)
        if is_last and self._start is not None:
            self._end_stream()
        return [*chunks, self._emit_chunk(is_last)] if self._accepted else chunks

    def close(self) -> list[SpeechChunk]:
        """End the stream, and return its last chunks."""
        return self(self._leftover[:0], is_last=True)

    @property
    def earliest_end(self) -> float:
        """The earliest time in seconds at which the current utterance can end, or 0 if none."""
        if self._start is None:
            return 0.0
        pause = self._required_pause(self._now - self._start + self._pause_steps)
        steps = min(self._now + pause - self._quiet_steps, self._start + 1.5 * self._max_steps)
        return steps * self._step_samples / self._rate

    def _end_stream(self) -> None:
        rest = [*self._pending, self._leftover]
        while rest and io.is_digital_silence(rest[-1]):
            rest.pop()
        self._accepted += rest or [self._leftover[:0]]  # Even an empty chunk ends the utterance.
        self._fill_pause(self._margin)

    def _fill_pause(self, steps: int) -> None:
        """Append comfort noise to an utterance that ends abruptly or in digital silence.

        A model emits the end of a word only after it has seen some of the pause that follows.
        """
        if steps > 0 and self._noise.pause_steps < _MIN_PAUSE:
            self._accepted.append(self._noise.generate(steps))

    def _process_steps(self, steps: NDArray[np.float32]) -> Iterator[SpeechChunk]:
        spectra = np.fft.rfft(steps * self._window)
        powers = np.add.reduceat(spectra.real**2 + spectra.imag**2, self._edges, axis=1).tolist()
        is_sounds = (~io.is_digital_silence(steps)).tolist()
        for step, band_powers, is_sound in zip(steps, powers, is_sounds, strict=True):
            # Digital silence is unlike any room, so neither the detectors nor the model see it.
            # Otherwise every detector must see every step, which is why `any` is given a list.
            is_active = is_sound and any([*map(_BandDetector.is_active, self._bands, band_powers)])
            self._now += 1
            self._quiet_steps = 0 if is_active else self._quiet_steps + 1
            self._pending.append(step)
            if is_sound:
                self._noise.update(step, sum(band_powers))
            if self._start is None:
                self._wait_for_speech(is_sound, is_active)
            elif not self._continue_utterance(self._now - self._start, is_sound):
                if not is_sound:  # No more than was withheld, so that utterances never overlap.
                    self._fill_pause(min(self._margin, len(self._pending)))
                yield self._emit_chunk(is_last=True)
            self._sound_steps = self._sound_steps + 1 if is_sound else 0

    def _is_brief(self, num_steps: int) -> bool:
        """Return whether all the sound since digital silence is `num_steps`, too few to judge."""
        return 0 < num_steps == self._sound_steps < _WARMUP_STEPS

    def _wait_for_speech(self, is_sound: bool, is_active: bool) -> None:
        """Between utterances, keep a margin of recent steps, and start one when speech comes."""
        if not is_sound and self._sound_steps > _MIN_PAUSE:
            is_active |= self._is_brief(len(self._pending) - 1)
        max_pending = self._margin if self._sound_steps >= _WARMUP_STEPS else _WARMUP_STEPS
        while len(self._pending) > (max_pending if is_sound or is_active else 0):
            self._pending.popleft()
        if is_active:
            self._start = self._now - len(self._pending)
            self._accept_pending()

    def _continue_utterance(self, length: int, is_sound: bool) -> bool:
        """Accept the pending steps unless this is a long pause, and return whether to go on."""
        pause = self._required_pause(length)
        if is_sound and self._quiet_steps <= min(self._margin, pause / 2):
            self._accept_pending()
        return self._quiet_steps < pause and length < 1.5 * self._max_steps

    def _required_pause(self, length: int) -> float:
        """Return the pause, in steps, that ends an utterance of `length` steps."""
        overrun = (length - self._target_steps) / (self._max_steps - self._target_steps)
        return self._pause_steps - min(max(overrun, 0), 1) * max(self._pause_steps - _MIN_PAUSE, 0)

    def _accept_pending(self) -> None:
        self._accepted += self._pending
        self._pending.clear()

    def _emit_chunk(self, is_last: bool) -> SpeechChunk:
        assert self._start is not None
        start_seconds = self._start * self._step_samples / self._rate
        samples = np.concatenate([self._leftover[:0], *self._accepted])
        self._accepted = []
        if is_last:
            self._start = None
        return SpeechChunk(start_seconds, Audio(samples, self._rate), is_last)


class EndpointSegmenter:
    """Iterates over the segments of a recording like `VadSegmenter`, but cuts as a stream would."""

    def __init__(self, blocks: Iterator[Signal], endpointer: Callable[[int], Endpointer]) -> None:
        self._blocks, self._make_endpointer, self.seconds = blocks, endpointer, 0.0

    def __iter__(self) -> Iterator[AudioSegment]:
        parts = []
        for start, audio, is_last in self._chunks():
            parts.append(audio.samples)
            if is_last:
                yield AudioSegment(start, Audio(np.concatenate(parts), audio.sample_rate))
                parts = []

    def _chunks(self) -> Iterator[SpeechChunk]:
        endpointer, count = None, 0
        for block in resample_to_first(self._blocks):
            endpointer = endpointer or self._make_endpointer(block.sample_rate)
            count += len(block.samples)
            self.seconds = count / block.sample_rate
            yield from endpointer(block.samples)
        if endpointer:
            yield from endpointer.close()


def resample_to_first(blocks: Iterator[Signal]) -> Iterator[Audio]:
    """Yield the blocks at the sample rate of the first, since some containers change theirs."""
    sample_rate = 0
    for block in blocks:
        if not isinstance(block, Audio):
            raise AudioError("This input", "is stored features or text, but the model reads audio.")
        sample_rate = sample_rate or block.sample_rate
        yield Audio(block.resample(sample_rate), sample_rate)
