"""OpenAI's `POST /v1/audio/transcriptions`.

The WebSocket that takes samples as they are made, and answers with words.
"""

import asyncio
import io
import json
import math
import re
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, TypeVar

import soundfile
from pydantic import Field, field_validator
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from sonant.audio.io import Audio
from sonant.audio.streaming import DEFAULT_SAMPLE_RATE
from sonant.recognition.output.formats import format_subtitles, make_subtitle_cues
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.streaming import TranscriptStream
from sonant.recognition.transcript import LiveTranscript, Transcript, Word
from sonant.serve import guard
from sonant.serve.engine import BatchingEngine, ServerMetrics
from sonant.serve.guard import ApiError, RequestFields, parse_fields, read_form, validate_upload
from sonant.utils.errors import SonantError

_MAX_HEADER_SPANS = 100
_NBEST = 5
_T = TypeVar("_T")


class TranscriptionForm(RequestFields):
    model: str = ""
    """Clients must send one, and there is only one to choose."""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "sonant_json"] = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    stream: bool = False
    language: str = Field("unknown", max_length=35)
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    temperature: float = 0
    chunking_strategy: Literal["auto"] = "auto"

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, temperature: float) -> float:
        if temperature:
            raise ValueError("sonant always gives its likeliest text. Send 0, or leave it out")
        return temperature

    def check(self) -> None:
        needs = {"timestamp_granularities": ["verbose_json"], "include": ["json"]}
        for name, formats in (needs | {"stream": ["json", "text"]}).items():
            if getattr(self, name) and self.response_format not in formats:
                raise ApiError(400, f"{name} needs response_format={formats[0]}. Send that.", name)
        if sum(map(len, [self.prompt, *self.keywords])) > guard.MAX_FIELD_CHARS:
            reason = f"The prompt and keywords are over {guard.MAX_FIELD_CHARS:,} characters."
            raise ApiError(400, f"{reason} Shorten them.", "prompt")

    def hotwords(self, recognizer: Recognizer) -> tuple[str, ...]:
        """A prompt is free text, so what the model cannot write of it is no mistake."""
        clauses = re.split(r"[,;\n，、]|[.?!。](?:\s|$)", self.prompt)
        parts = (*filter(recognizer.can_boost, filter(None, clauses)), *self.keywords)
        return tuple(dict.fromkeys(one.strip() for one in parts if one.strip()))


async def handle_transcription(
    request: Request, engine: BatchingEngine, metrics: ServerMetrics
) -> Response:
    options, content, _ = await read_form(request, TranscriptionForm)
    options.check()
    audio = await validate_upload(content)
    result = await _cancel_on_disconnect(request, _recognize(engine, audio, options))
    metrics.audio_seconds.labels("upload").inc(result.duration)
    response = (
        _sse_response(result, options) if options.stream else _format_response(result, options)
    )
    if result.lost:  # Text and subtitles have no other place for it.
        stretches = (f"{start}-{end}" for start, end in result.lost[:_MAX_HEADER_SPANS])
        response.headers["Sonant-Lost-Audio"] = ", ".join(stretches)
    return response


async def _recognize(
    engine: BatchingEngine, audio: Audio | bytes, options: TranscriptionForm
) -> Transcript:
    phrases = options.hotwords(engine.recognizer)
    try:
        best = await engine.transcribe(audio, (phrases, 1))
    except SonantError as error:  # The audio has been read once already.
        param = "keywords" if options.keywords else "prompt" if phrases else "file"
        raise ApiError(400, str(error).replace("--boost", "The phrase"), param) from None
    if options.response_format != "sonant_json":
        return best
    # A search for several is another search, whose first need not be the usual text.
    wide = await engine.transcribe(audio, (phrases, _NBEST))
    others = (one for one in (wide, *wide.alternatives) if one.text != best.text)
    return replace(best, alternatives=tuple(others))


async def _cancel_on_disconnect(request: Request, work: Awaitable[_T]) -> _T:
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


def _format_response(result: Transcript, options: TranscriptionForm) -> Response:
    match options.response_format:
        case "text":
            return PlainTextResponse(f"{result.text}\n")
        case "srt" | "vtt" as kind:
            media = "text/vtt" if kind == "vtt" else "text/plain"
            return Response(format_subtitles(result, kind), media_type=media)
        case "verbose_json":
            return JSONResponse(_verbose_json(result, options))
        case "sonant_json":
            others = [one.text for one in result.alternatives]
            cues = {kind: format_subtitles(result, kind) for kind in ("srt", "vtt")}
            return JSONResponse(_transcript_json(result) | {"alternatives": others} | cues)
    return JSONResponse(_plain_json(result, options) | _usage_json(result))


def _transcript_json(result: Transcript) -> dict[str, Any]:
    words = [vars(word).copy() for word in result.words]
    return {"duration": result.duration, "text": result.text, "words": words} | _lost_json(result)


def _lost_json(result: Transcript) -> dict[str, Any]:
    return {"lost": result.lost} if result.lost else {}


def _log_prob(word: Word) -> float:
    return round(math.log(max(word.confidence, 1e-4)), 4)


def _plain_json(result: Transcript, options: TranscriptionForm) -> dict[str, Any]:
    rows = [
        {"token": one.word, "bytes": list(one.word.encode()), "logprob": _log_prob(one)}
        for one in result.words
    ]
    return (
        {"text": result.text} | ({"logprobs": rows} if options.include else {}) | _lost_json(result)
    )


def _usage_json(result: Transcript) -> dict[str, Any]:
    return {"usage": {"type": "duration", "seconds": math.ceil(result.duration)}}


def _verbose_json(result: Transcript, options: TranscriptionForm) -> dict[str, Any]:
    wanted, own = options.timestamp_granularities or ("segment",), _transcript_json(result)
    own = {"task": "transcribe", "language": options.language} | own | _usage_json(result)
    if "word" not in wanted:
        del own["words"]
    return own | ({"segments": _segments_json(result)} if "segment" in wanted else {})


def _segments_json(result: Transcript) -> list[dict[str, Any]]:
    """As in the subtitles. Whisper's own fields, which clients require, are zero or empty."""
    segments = []
    for number, cue in enumerate(make_subtitle_cues(result.words, result.duration)):
        text = cue.text.replace("\n", " ")
        scores = [_log_prob(w) for w in result.words if cue.start < w.end <= cue.end] or [0]
        segments.append(
            {"id": number, "start": round(cue.start, 3), "end": round(cue.end, 3), "text": text}
            | {"avg_logprob": round(sum(scores) / len(scores), 4)}
            | {"compression_ratio": round(len(raw := text.encode()) / len(zlib.compress(raw)), 4)}
            | {"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0}
        )
    return segments


def _sse_response(result: Transcript, options: TranscriptionForm) -> Response:
    events: list[dict[str, Any]] = [
        {"type": "transcript.text.delta", "delta": " " * (at > 0) + one.word}
        for at, one in enumerate(result.words)
    ]
    events.append({"type": "transcript.text.done"} | _plain_json(result, options))
    lines = [f"data: {json.dumps(one)}\n\n" for one in events]
    return Response("".join(lines) + "data: [DONE]\n\n", media_type="text/event-stream")


_SUBPROTOCOL, _TELEPHONE_RATE = "sonant", 8000
_MAX_FEED_SECONDS = 2  # The most that one stream is given at a time, so that others get their turn.


class StreamParams(RequestFields):
    encoding: Literal["pcm16", "mulaw"] = "pcm16"
    rate: int | None = None


class _AudioBuffer:
    """What has come and is not heard yet. While that is much, the sender has to wait."""

    def __init__(self) -> None:
        self._data, self._changed, self._is_closed = bytearray(), asyncio.Condition(), False

    async def put(self, piece: bytes) -> None:
        async with self._changed:
            self._data += piece
            self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._data) < guard.MAX_MESSAGE_BYTES)

    async def close(self) -> None:
        async with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    async def take(self, most: int) -> bytes:
        """Nothing, once it has ended and all is taken."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._data or self._is_closed)
            piece = bytes(self._data[:most])
            del self._data[:most]
            self._changed.notify_all()
            return piece


class WebSocketHandler:
    def __init__(self, engine: BatchingEngine, metrics: ServerMetrics) -> None:
        self._engine, self._audio_seconds = engine, metrics.audio_seconds.labels("stream")
        self._executor = ThreadPoolExecutor(1)  # The steps are too small to gain from more.
        self._readers: dict[asyncio.Task[None], asyncio.Event] = {}

    async def shutdown(self) -> None:
        """End every stream's audio, and wait until each has been sent its last words."""
        for reader in self._readers:
            reader.cancel()
        waits = [done.wait() for done in self._readers.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*waits), guard.IDLE_SECONDS)

    async def handle(self, socket: WebSocket) -> None:
        await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
        inbox = _AudioBuffer()
        self._readers[reader := asyncio.create_task(_receive_audio(socket, inbox))] = (
            asyncio.Event()
        )
        with suppress(WebSocketDisconnect):
            try:
                await self._transcribe(socket, inbox)
                await asyncio.wait([reader])
                if not reader.cancelled():
                    reader.result()
                await socket.send_json({"type": "done"})
                await socket.close(1001 if reader.cancelled() else 1000)
            except (ApiError, SonantError) as error:
                refusal = error if isinstance(error, ApiError) else ApiError(400, str(error))
                await socket.send_json({"type": "error"} | refusal.body())
                await socket.close(1008)
            finally:
                reader.cancel()
                self._readers.pop(reader).set()

    async def _transcribe(self, socket: WebSocket, inbox: _AudioBuffer) -> None:
        given = parse_fields(StreamParams, dict(socket.query_params))
        is_telephone = given.encoding == "mulaw"
        usual = _TELEPHONE_RATE if is_telephone else DEFAULT_SAMPLE_RATE
        rate, loop = usual if given.rate is None else given.rate, asyncio.get_running_loop()
        stream: TranscriptStream = await loop.run_in_executor(
            self._executor, self._engine.recognizer.stream, rate
        )

        async def tell(step: Callable[..., list[LiveTranscript]], *given: object) -> None:
            for one in await loop.run_in_executor(self._executor, step, *given):
                kind = "final" if one.is_final else "partial"
                await socket.send_json({"type": kind} | _transcript_json(one))

        await socket.send_json({"type": "ready", "look_ahead_seconds": stream.look_ahead_seconds})
        size = 1 if is_telephone else 2
        while piece := await inbox.take(_MAX_FEED_SECONDS * rate * size):
            await tell(stream.feed, _decode_mulaw(piece) if is_telephone else piece)
            self._audio_seconds.inc(len(piece) / size / rate)
        await tell(stream.close)


async def _receive_audio(socket: WebSocket, inbox: _AudioBuffer) -> None:
    try:
        while True:
            async with asyncio.timeout(guard.IDLE_SECONDS):
                message = await socket.receive()
            if message["type"] == "websocket.disconnect" or message.get("text") == "end":
                return
            if message.get("bytes") is None:
                raise ApiError(400, "Send samples as binary messages, and then the text: end")
            await inbox.put(message["bytes"])
    except TimeoutError:
        reason = f"No audio came for {guard.IDLE_SECONDS:g} seconds. Connect again."
        raise ApiError(408, reason) from None
    finally:
        await inbox.close()


def _decode_mulaw(piece: bytes) -> object:
    raw = {"format": "RAW", "subtype": "ULAW", "samplerate": _TELEPHONE_RATE, "channels": 1}
    return soundfile.read(io.BytesIO(piece), dtype="float32", **raw)[0]
