"""Audio that is still being made: a caller's pieces, a pipe or a microphone.

Work on a sequence that arrives in parts, with the result that the whole would give.

Finding where utterances begin and end in audio that is still arriving.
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

from sonant.audio.io import (
    Audio,
    Samples,
    Signal,
    StreamingDownmixer,
    check_audio_limits,
    is_digital_silence,
)
from sonant.audio.segmentation import AudioSegment, max_segment_seconds
from sonant.audio.sources import AudioError
from sonant.utils.console import log
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.seeds import derive_rng

DEFAULT_SAMPLE_RATE = 16_000
_MAX_CHANNELS, _PIPE_BYTES, _MAX_HEADER_BYTES = 8, 1 << 16, 1 << 24
_MIC_TIMEOUT_SECONDS = 10
_CONTAINER_MAGIC = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]\0|FORM|NIST_1A|RF64|\x1aE\xdf\xa3|....ftyp|\.snd|caff|#!AMR"
    rb"|\xff[\xe2-\xfb].{11,36}(Xing|Info)",
    re.DOTALL,
)
_CONVERT_HINT = "convert it with: ffmpeg -i FILE -f s16le -ac 1 -ar 16000 -"


class PcmReader:
    """Pieces as mono samples. Unlike for a whole array, nothing is guessed from their values or
    their length, since each piece could be guessed differently."""

    def __init__(self, rate: int, name: str = "The stream", channels: int = 1) -> None:
        """Bytes have this many channels."""
        check_audio_limits(name, 0, 1, rate)
        self._name, self._channels, self._leftover, self._is_first = name, channels, b"", True
        self._rate = rate
        self._mixer: StreamingDownmixer | None = None

    def __call__(self, piece: object) -> Samples:
        if isinstance(piece, bytes | bytearray | memoryview):
            held = self._leftover + bytes(piece)
            if self._is_first and (held.startswith(b"RIFF") or _CONTAINER_MAGIC.match(held)):
                raise AudioError(self._name, "was given a file. Give it only the samples.")
            whole = len(held) - len(held) % (2 * self._channels)
            piece = np.frombuffer(held[:whole], "<i2").reshape(-1, self._channels)
            self._leftover = held[whole:]
        array, self._is_first = np.asarray(piece), False
        is_float, shape = array.dtype.kind == "f", array.shape
        is_shaped = len(shape) == 1 or (len(shape) == 2 and 0 < shape[1] <= _MAX_CHANNELS)
        if not (is_shaped and (is_float or array.dtype == np.int16)):
            raise AudioError(
                self._name,
                f"was given a {type(piece).__name__} of {array.dtype} with shape {shape}. Give it "
                "bytes, or floats or 16-bit integers shaped (samples) or (samples, channels).",
            )
        samples: Samples = array.astype(np.float32) / np.float32(1 if is_float else 32768)
        if not np.isfinite(samples).all():
            raise AudioError(self._name, "was given samples that are not numbers. Leave those out.")
        if samples.ndim == 1 or shape[1] == 1:
            return samples.reshape(-1)
        if not self._mixer or self._mixer.channels != shape[1]:
            self._mixer = StreamingDownmixer(self._rate, shape[1])
        return self._mixer(samples)


def read_pipe(pipe: Any, rate: int | None) -> Iterator[Audio]:
    """Little-endian 16-bit samples, which may have the header of a WAV file."""
    name, channels, left = "Standard input", 1, math.inf
    if pipe.isatty():
        raise AudioError(name, "is the keyboard. Pipe audio into it, or use --microphone.")
    if _CONTAINER_MAGIC.match(start := pipe.peek(64)):
        raise AudioError(
            name, f"is an audio file, not plain samples. Name the file, or {_CONVERT_HINT}"
        )
    if start.startswith(b"RIFF"):
        own, channels, left = _read_wav_header(pipe, name)
        if rate not in (None, own):
            raise AudioError(name, f"says that its rate is {own} Hz. Leave out --rate.")
        rate = own
    rate = DEFAULT_SAMPLE_RATE if rate is None else rate
    read = PcmReader(rate, name, channels)
    if not pipe.peek(1):
        raise AudioError(name, "is empty. Check the command that writes to it.")
    while piece := pipe.read1(min(_PIPE_BYTES, left)):
        left -= len(piece)
        yield Audio(read(piece), rate)


def _read_wav_header(pipe: Any, name: str) -> tuple[int, int, float]:
    """Rate, channels and bytes to come. `wave` trusts sizes that a pipe's writer cannot know."""
    pipe.read(12)
    form = b""
    while (head := pipe.read(8))[:4] != b"data":
        if len(head) < 8 or (size := int.from_bytes(head[4:], "little")) > _MAX_HEADER_BYTES:
            raise AudioError(name, f"has a damaged WAV header. Name the file, or {_CONVERT_HINT}")
        content = pipe.read(size + size % 2)
        form = content if head[:4] == b"fmt " else form
    _, channels, rate, _, _, bits = struct.unpack("<HHIIHH", form[:16].ljust(16, b"\0"))
    if bits != 16 or not 0 < channels <= _MAX_CHANNELS:
        reason = f"is not 16-bit audio of 1 to {_MAX_CHANNELS} channels."
        raise AudioError(name, f"{reason} Name the file, or {_CONVERT_HINT}")
    size = int.from_bytes(head[4:], "little")
    return rate, channels, size if 0 < size < 0x7FFF0000 else math.inf


def read_microphone(rate: int | None) -> Iterator[Audio]:
    """The system's default input, at its own rate unless one is given."""
    try:
        sounddevice = import_extra("sounddevice", "microphone")
    except OSError as error:
        raise SonantError(f"{error}. Install it, for example as libportaudio2.") from None
    pieces: queue.SimpleQueue[tuple[bytes, bool]] = queue.SimpleQueue()

    def keep(samples: Any, _count: int, _time: object, status: Any) -> None:
        pieces.put((bytes(samples), status.input_overflow))

    try:
        if rate is None:
            rate = round(sounddevice.query_devices(kind="input")["default_samplerate"])
        read = PcmReader(rate, "The microphone")
        with sounddevice.RawInputStream(rate, rate // 50, channels=1, dtype="int16", callback=keep):
            log.info("Listening. Press Ctrl-C to stop.")
            while True:
                piece, has_gap = pieces.get(timeout=_MIC_TIMEOUT_SECONDS)
                if has_gap:
                    log.warning("Some audio was lost. Close other programs, or use --greedy.")
                yield Audio(read(piece), rate)
    except sounddevice.PortAudioError as error:
        cure = "Check that there is one and that this program may use it, or try another --rate."
        raise SonantError(f"The microphone cannot be opened ({error}). {cure}") from None
    except queue.Empty:
        log.warning("The microphone has stopped. Check that it is plugged in.")


# A filter like that of soxr, for whole recordings: flat to 91% of the band, and then −90 dB.
_FILTER_HALF_WIDTH, _CUTOFF, _KAISER_BETA, _MAX_PHASES = 64, 0.955, 9.0, 1024


@dataclass(frozen=True)
class ReceptiveField:
    """An output stands for `stride` inputs, and also reads some before and after those."""

    stride: int
    left: int = 0
    right: int = 0


class SlidingWindow:
    """Runs a function again on what it needs of the past, and keeps the outputs that are new."""

    def __init__(
        self, compute: Callable[[NDArray[Any]], NDArray[Any]], reach: ReceptiveField
    ) -> None:
        self._compute, self._field = compute, reach
        self._buffer: list[NDArray[Any]] = []
        self._num_emitted = 0  # Of the outputs for what is held.

    def __call__(self, inputs: NDArray[Any], is_last: bool) -> NDArray[Any]:
        reach, held = self._field, np.concatenate([*self._buffer, inputs])
        outputs = self._compute(held)
        ready = len(outputs) if is_last else max(len(held) - reach.right, 0) // reach.stride
        new, self._num_emitted = (
            outputs[self._num_emitted : ready],
            min(ready, 1 + reach.left // reach.stride),
        )
        self._buffer = [held[(ready - self._num_emitted) * reach.stride :]]
        return new


class StreamingResampler:
    """A windowed sinc that waits only for its own length. soxr's stream holds back up to 120 ms."""

    def __init__(self, old: int, new: int) -> None:
        old = int(old)  # Sound cards' libraries give their rates as floats.
        self._up, self._down = (rate // math.gcd(old, new) for rate in (new, old))
        narrowing = min(new / old, 1)
        self._half_width = half = math.ceil(_FILTER_HALF_WIDTH / narrowing) if old != new else 0
        self.delay_seconds = half / old
        phases = min(self._up, _MAX_PHASES)
        times = np.arange(1 - half, half + 1) - np.arange(phases)[:, None] / phases
        filters = np.sinc(_CUTOFF * narrowing * times) * np.i0(
            _KAISER_BETA * np.sqrt(1 - (times / max(half, 1)) ** 2)
        )
        self._filters = (filters / filters.sum(axis=1, keepdims=True)).astype(np.float32)
        self._buffer: Samples = np.zeros(max(half - 1, 0), np.float32)
        self._offset = 0  # Of the next output's window in that, in parts of a sample.

    def __call__(self, samples: Samples, is_last: bool) -> Samples:
        if not self._half_width:
            return samples
        from sonant.kernels.audio import polyphase_filter  # Importing numba takes a while.

        held = np.concatenate(
            [self._buffer, samples, np.zeros(self._half_width * is_last, np.float32)]
        )
        places = np.arange(
            self._offset, (len(held) + 1 - 2 * self._half_width) * self._up, self._down
        )
        starts, parts = np.divmod(places, self._up)
        used, self._offset = divmod(self._offset + len(places) * self._down, self._up)
        self._buffer = held[used:]
        return polyphase_filter(held, starts, self._filters, parts * len(self._filters) // self._up)


_STEP_SECONDS = 0.01
_BANDS_HZ = 250, 1500  # Where each begins. Below is rumble; in hiss, only the first stands out.
_SMOOTHING = 0.25  # Each step's share in the power that is judged.
_FLOOR_RISE_DB, _PEAK_FALL_DB = 0.03, 0.02  # In a step.
_MIN_SNR_DB, _MAX_SNR_DB, _RANGE_FRACTION = 5.0, 12.0, 0.3  # By how much speech is above the floor.
_RANGE_DB = 45.0  # What is further below the peak is never speech.
_COMFORT_NOISE_DB = 35.0  # Made-up room noise is at least this far below the peak.
# These are in steps.
_WARMUP_STEPS = 50  # Speech this early may have been going on from the start.
_MIN_PAUSE, _MIN_MARGIN, _MAX_MARGIN = 10, 5, 40


class SpeechChunk(NamedTuple):
    """The next samples of an utterance."""

    start: float
    """Of the utterance, in seconds."""
    audio: Audio
    is_last: bool


class _BandDetector:
    """Judges each step's power against the quietest and the loudest of late."""

    def __init__(self) -> None:
        self._power, self._floor, self._peak, self._steps = 0.0, np.inf, -np.inf, 0

    def is_active(self, power: float) -> bool:
        self._steps += 1
        self._power += (power - self._power) * max(_SMOOTHING, 1 / self._steps)
        level = 10 * math.log10(self._power + 1e-20)
        floor = self._floor = min(level, self._floor + _FLOOR_RISE_DB if self._steps > 4 else level)
        peak = self._peak = max(level, self._peak - _PEAK_FALL_DB)
        if self._steps < _WARMUP_STEPS and peak - level > _MAX_SNR_DB:
            return True
        above = min(max(_RANGE_FRACTION * (peak - floor), _MIN_SNR_DB), _MAX_SNR_DB)
        return level > max(floor + above, peak - _RANGE_DB)


class _ComfortNoise:
    """Remembers the quietest step of late, to make noise that is like it."""

    def __init__(self, size: int) -> None:
        self._quietest: Samples = np.zeros(size, np.float32)
        self._power, self._limit, self._peak = 1.0, math.inf, 0.0
        self.pause_steps = 0
        """How many steps in a row have been only the room."""

    def update(self, step: Samples, power: float) -> None:
        self._limit *= 10 ** (_FLOOR_RISE_DB / 10)
        self._peak = max(power, self._peak * 10 ** (-_PEAK_FALL_DB / 10))
        if 0 < power < self._limit:
            self._quietest, self._power, self._limit = step, power, power
        is_room = power < min(
            self._power * 10 ** (_MAX_SNR_DB / 10), self._peak / 10 ** (_MAX_SNR_DB / 10)
        )
        self.pause_steps = self.pause_steps + 1 if is_room else 0

    def generate(self, steps: int) -> Samples:
        """Well below the speech, even if there has been no pause to learn from."""
        size = len(self._quietest)
        response = (
            (self._quietest - self._quietest.mean()) * np.hanning(size) / math.sqrt(0.375 * size)
        )
        noise = np.convolve(
            derive_rng("room").standard_normal((steps + 1) * size - 1), response, "valid"
        )
        gain = min(math.sqrt(self._peak / self._power) * 10 ** (-_COMFORT_NOISE_DB / 20), 1)
        return (gain * noise).astype(np.float32)


class Endpointer:
    """Passes on the speech, with a margin of each pause. How the audio is parted changes nothing.

    Past `piece_seconds`, ever shorter pauses end an utterance, and in the end it is simply cut.
    """

    def __init__(self, heard: int, rate: int, piece_seconds: float, pause_seconds: float) -> None:
        """It takes audio at the rate `heard`, and gives it at `rate`."""
        self._resample, self._rate = StreamingResampler(heard, rate), rate
        self._step_samples = size = round(_STEP_SECONDS * rate)
        self.delay_seconds = self._resample.delay_seconds + _STEP_SECONDS
        """The longest that it holds speech back, in seconds."""
        self._window = np.hanning(size + 2)[1:-1]
        self._edges = [round(min(hz, rate / 4) * size / rate) for hz in _BANDS_HZ]
        self._target_steps, self._max_steps, self._pause_steps = (
            round(seconds / _STEP_SECONDS)
            for seconds in (piece_seconds, max_segment_seconds(piece_seconds), pause_seconds)
        )
        self._margin = min(max(self._target_steps // 10, _MIN_MARGIN), _MAX_MARGIN)
        self._bands = [_BandDetector() for _ in _BANDS_HZ]
        self._noise = _ComfortNoise(size)
        self._leftover: Samples = np.zeros(0, np.float32)  # Less than a step.
        self._pending: deque[Samples] = deque()  # The latest steps, which may yet be passed on.
        self._accepted: list[Samples] = []
        self._start: int | None = None
        self._now = self._quiet_steps = self._sound_steps = 0

    def __call__(self, samples: Samples, is_last: bool = False) -> list[SpeechChunk]:
        samples = np.concatenate([self._leftover, self._resample(samples, is_last)])
        count = len(samples) // self._step_samples
        steps, self._leftover = np.split(samples, [count * self._step_samples])
        stretches = (
            list(self._process_steps(steps.reshape(count, self._step_samples))) if count else []
        )
        if is_last and self._start is None and self._is_brief(len(self._pending)):
            self._start = self._now - len(self._pending)
        if is_last and self._start is not None:
            self._end_stream()
        return [*stretches, self._emit_chunk(is_last)] if self._accepted else stretches

    def close(self) -> list[SpeechChunk]:
        return self(self._leftover[:0], is_last=True)

    @property
    def earliest_end(self) -> float:
        """The second before which an utterance that is going on cannot end."""
        if self._start is None:
            return 0.0
        pause = self._required_pause(self._now - self._start + self._pause_steps)
        steps = min(self._now + pause - self._quiet_steps, self._start + 1.5 * self._max_steps)
        return steps * self._step_samples / self._rate

    def _end_stream(self) -> None:
        rest = [*self._pending, self._leftover]
        while rest and is_digital_silence(rest[-1]):
            rest.pop()
        self._accepted += rest or [self._leftover[:0]]  # Even an empty stretch ends the utterance.
        self._fill_pause(self._margin)

    def _fill_pause(self, steps: int) -> None:
        """A model writes the end of a word only when it has heard some of the pause after it. So
        an utterance that ends in nothing, or in digital silence, is given the sound of a room."""
        if steps > 0 and self._noise.pause_steps < _MIN_PAUSE:
            self._accepted.append(self._noise.generate(steps))

    def _process_steps(self, steps: NDArray[np.float32]) -> Iterator[SpeechChunk]:
        spectra = np.fft.rfft(steps * self._window)
        powers = np.add.reduceat(spectra.real**2 + spectra.imag**2, self._edges, axis=1).tolist()
        sounding = (~is_digital_silence(steps)).tolist()
        for step, own, is_sound in zip(steps, powers, sounding, strict=True):
            # Digital silence is unlike any room. It is no floor, and the model is spared it.
            is_active = is_sound and any([*map(_BandDetector.is_active, self._bands, own)])
            self._now, self._quiet_steps = self._now + 1, 0 if is_active else self._quiet_steps + 1
            self._pending.append(step)
            if is_sound:
                self._noise.update(step, sum(own))
            if self._start is None:
                self._wait_for_speech(is_sound, is_active)
            elif not self._continue_utterance(self._now - self._start, is_sound):
                if not is_sound:  # No more than was withheld, so that utterances never overlap.
                    self._fill_pause(min(self._margin, len(self._pending)))
                yield self._emit_chunk(is_last=True)
            self._sound_steps = self._sound_steps + 1 if is_sound else 0

    def _is_brief(self, held: int) -> bool:
        """Whether that is all the sound since silence, and too short to tell from a pause."""
        return 0 < held == self._sound_steps < _WARMUP_STEPS

    def _wait_for_speech(self, is_sound: bool, is_active: bool) -> None:
        is_active |= (
            not is_sound
            and self._is_brief(len(self._pending) - 1)
            and self._sound_steps > _MIN_PAUSE
        )
        most = self._margin if self._sound_steps >= _WARMUP_STEPS else _WARMUP_STEPS
        while len(self._pending) > most * (is_sound or is_active):
            self._pending.popleft()
        if is_active:
            self._start = self._now - len(self._pending)
            self._accept_pending()

    def _continue_utterance(self, length: int, is_sound: bool) -> bool:
        pause = self._required_pause(length)
        if is_sound and self._quiet_steps <= min(self._margin, pause / 2):
            self._accept_pending()
        return self._quiet_steps < pause and length < 1.5 * self._max_steps

    def _required_pause(self, length: int) -> float:
        share = min(
            max((length - self._target_steps) / (self._max_steps - self._target_steps), 0), 1
        )
        return self._pause_steps - share * max(self._pause_steps - _MIN_PAUSE, 0)

    def _accept_pending(self) -> None:
        self._accepted += self._pending
        self._pending.clear()

    def _emit_chunk(self, is_last: bool) -> SpeechChunk:
        assert self._start is not None
        samples, start = np.concatenate([self._leftover[:0], *self._accepted]), self._start
        self._accepted, self._start = [], None if is_last else start
        return SpeechChunk(
            start * self._step_samples / self._rate, Audio(samples, self._rate), is_last
        )


class EndpointSegmenter:
    """Like a `Cutter`, but it cuts where a stream would."""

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
            self.seconds = (count := count + len(block.samples)) / block.sample_rate
            yield from endpointer(block.samples)
        yield from endpointer.close() if endpointer else ()


def resample_to_first(blocks: Iterator[Signal]) -> Iterator[Audio]:
    """That of the first, since some containers can change theirs."""
    rate = 0
    for block in blocks:
        if not isinstance(block, Audio):
            raise AudioError("This input", "is stored features or text, but the model reads audio.")
        yield Audio(block.resample(rate := rate or block.sample_rate), rate)
