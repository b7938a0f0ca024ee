"""Audio that is still being made: a caller's pieces, a pipe or a microphone."""

import math
import queue
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from sonant.audio.mixing import StreamMixer
from sonant.audio.reading import Audio, Samples, check_size
from sonant.audio.sources import AudioError
from sonant.console import log
from sonant.errors import SonantError, import_extra

USUAL_RATE = 16_000
_MAX_CHANNELS, _PIPE_BYTES, _MAX_HEADER_BYTES = 8, 1 << 16, 1 << 24
_PATIENCE_SECONDS = 10
_CONTAINER = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]\0|FORM|NIST_1A|RF64|\x1aE\xdf\xa3|....ftyp|\.snd|caff|#!AMR"
    rb"|\xff[\xe2-\xfb].{11,36}(Xing|Info)",
    re.DOTALL,
)
_CONVERT = "convert it with: ffmpeg -i FILE -f s16le -ac 1 -ar 16000 -"


class SampleReader:
    """Pieces as mono samples. Unlike for a whole array, nothing is guessed from their values or
    their length, since each piece could be guessed differently."""

    def __init__(self, rate: int, name: str = "The stream", channels: int = 1) -> None:
        """Bytes have this many channels."""
        check_size(name, 0, 1, rate)
        self._name, self._channels, self._rest, self._is_new = name, channels, b"", True
        self._rate = rate
        self._mixer: StreamMixer | None = None

    def __call__(self, piece: object) -> Samples:
        if isinstance(piece, bytes | bytearray | memoryview):
            held = self._rest + bytes(piece)
            if self._is_new and (held.startswith(b"RIFF") or _CONTAINER.match(held)):
                raise AudioError(self._name, "was given a file. Give it only the samples.")
            whole = len(held) - len(held) % (2 * self._channels)
            piece = np.frombuffer(held[:whole], "<i2").reshape(-1, self._channels)
            self._rest = held[whole:]
        array, self._is_new = np.asarray(piece), False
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
            self._mixer = StreamMixer(self._rate, shape[1])
        return self._mixer(samples)


def read_pipe(pipe: Any, rate: int | None) -> Iterator[Audio]:
    """Little-endian 16-bit samples, which may have the header of a WAV file."""
    name, channels, left = "Standard input", 1, math.inf
    if pipe.isatty():
        raise AudioError(name, "is the keyboard. Pipe audio into it, or use --microphone.")
    if _CONTAINER.match(start := pipe.peek(64)):
        raise AudioError(name, f"is an audio file, not plain samples. Name the file, or {_CONVERT}")
    if start.startswith(b"RIFF"):
        own, channels, left = _wav_header(pipe, name)
        if rate not in (None, own):
            raise AudioError(name, f"says that its rate is {own} Hz. Leave out --rate.")
        rate = own
    rate = USUAL_RATE if rate is None else rate
    read = SampleReader(rate, name, channels)
    if not pipe.peek(1):
        raise AudioError(name, "is empty. Check the command that writes to it.")
    while piece := pipe.read1(min(_PIPE_BYTES, left)):
        left -= len(piece)
        yield Audio(read(piece), rate)


def _wav_header(pipe: Any, name: str) -> tuple[int, int, float]:
    """Rate, channels and bytes to come. `wave` trusts sizes that a pipe's writer cannot know."""
    pipe.read(12)
    form = b""
    while (head := pipe.read(8))[:4] != b"data":
        if len(head) < 8 or (size := int.from_bytes(head[4:], "little")) > _MAX_HEADER_BYTES:
            raise AudioError(name, f"has a damaged WAV header. Name the file, or {_CONVERT}")
        content = pipe.read(size + size % 2)
        form = content if head[:4] == b"fmt " else form
    _, channels, rate, _, _, bits = struct.unpack("<HHIIHH", form[:16].ljust(16, b"\0"))
    if bits != 16 or not 0 < channels <= _MAX_CHANNELS:
        reason = f"is not 16-bit audio of 1 to {_MAX_CHANNELS} channels."
        raise AudioError(name, f"{reason} Name the file, or {_CONVERT}")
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
        read = SampleReader(rate, "The microphone")
        with sounddevice.RawInputStream(rate, rate // 50, channels=1, dtype="int16", callback=keep):
            log.info("Listening. Press Ctrl-C to stop.")
            while True:
                piece, has_gap = pieces.get(timeout=_PATIENCE_SECONDS)
                if has_gap:
                    log.warning("Some audio was lost. Close other programs, or use --greedy.")
                yield Audio(read(piece), rate)
    except sounddevice.PortAudioError as error:
        cure = "Check that there is one and that this program may use it, or try another --rate."
        raise SonantError(f"The microphone cannot be opened ({error}). {cure}") from None
    except queue.Empty:
        log.warning("The microphone has stopped. Check that it is plugged in.")
