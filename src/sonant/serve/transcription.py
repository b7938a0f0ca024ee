"""The routes that transcribe: OpenAI's `POST /v1/audio/transcriptions`, and the live WebSocket."""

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
"""The most damaged spans that the `Sonant-Lost-Audio` header lists."""
_NBEST = 5
"""The size of the n-best list behind the alternatives of `sonant_json`."""
_SUBPROTOCOL = "sonant"
_TELEPHONE_RATE = 8000
_MAX_FEED_SECONDS = 2
"""The most audio that one stream is fed at a time, so that the others get their turn."""
_T = TypeVar("_T")


class TranscriptionForm(RequestFields):
    """The fields of a transcription request, as OpenAI's API names them."""

    model: str = ""
    """Ignored. Clients must send a model's name, but the server has only one model."""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "sonant_json"] = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    stream: bool = False
    language: str = Field("unknown", max_length=35)
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    temperature: float = 0
    chunking_strategy: Literal["auto"] = "auto"
    punctuate: bool | None = None
    """Whether to restore capitals and punctuation. By default, as the server was started."""

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, temperature: float) -> float:
        if temperature:
            raise ValueError("sonant always gives its likeliest text. Send 0, or leave it out")
        return temperature

    def check(self) -> None:
        """Raise `ApiError` if the fields conflict, or the prompt and keywords are too long."""
        allowed_formats = {
            "timestamp_granularities": ["verbose_json"],
            "include": ["json"],
            "stream": ["json", "text"],
        }
        for name, formats in allowed_formats.items():
            if getattr(self, name) and self.response_format not in formats:
                raise ApiError(400, f"{name} needs response_format={formats[0]}. Send that.", name)
        if sum(map(len, [self.prompt, *self.keywords])) > guard.MAX_FIELD_CHARS:
            reason = f"The prompt and keywords are over {guard.MAX_FIELD_CHARS:,} characters."
            raise ApiError(400, f"{reason} Shorten them.", "prompt")

    def hotwords(self, recognizer: Recognizer) -> tuple[str, ...]:
        """Return the keywords and the clauses of the prompt, as phrases to boost.

        A prompt is free text, so clauses that the model cannot spell are skipped without an error.
        """
        clauses = re.split(r"[,;\n，、]|[.?!。](?:\s|$)", self.prompt)
        parts = (*filter(recognizer.can_boost, filter(None, clauses)), *self.keywords)
        return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


async def handle_transcription(
    request: Request, engine: BatchingEngine, metrics: ServerMetrics
) -> Response:
    """Answer a request to `POST /v1/audio/transcriptions`."""
    form, content, _ = await read_form(request, TranscriptionForm)
    form.check()
    audio = await validate_upload(content)
    result = await _cancel_on_disconnect(request, _recognize(engine, audio, form))
    metrics.audio_seconds.labels("upload").inc(result.duration)
    response = _sse_response(result, form) if form.stream else _format_response(result, form)
    if result.lost:  # Plain text and subtitles have no field in which to report damage.
        spans = (f"{start}-{end}" for start, end in result.lost[:_MAX_HEADER_SPANS])
        response.headers["Sonant-Lost-Audio"] = ", ".join(spans)
    return response


async def _recognize(
    engine: BatchingEngine, audio: Audio | bytes, form: TranscriptionForm
) -> Transcript:
    hotwords = form.hotwords(_with_punctuation(engine.recognizer, form.punctuate))
    try:
        best = await engine.transcribe(audio, (hotwords, 1, form.punctuate))
    except SonantError as error:  # The audio is already validated, so suspect the hotwords first.
        param = "keywords" if form.keywords else "prompt" if hotwords else "file"
        raise ApiError(400, str(error).replace("--boost", "The phrase"), param) from None
    if form.response_format != "sonant_json":
        return best
    # An n-best search is a different search, whose top hypothesis may not be the usual one.
    nbest = await engine.transcribe(audio, (hotwords, _NBEST, form.punctuate))
    alternatives = (hyp for hyp in (nbest, *nbest.alternatives) if hyp.text != best.text)
    return replace(best, alternatives=tuple(alternatives))


def _with_punctuation(recognizer: Recognizer, punctuate: bool | None) -> Recognizer:
    try:
        return recognizer.with_punctuation(punctuate)
    except SonantError as error:
        raise ApiError(400, str(error), "punctuate") from None


async def _cancel_on_disconnect(request: Request, work: Awaitable[_T]) -> _T:
    """Await `work`, but cancel it if the client disconnects first."""
    task, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


def _format_response(result: Transcript, form: TranscriptionForm) -> Response:
    match form.response_format:
        case "text":
            return PlainTextResponse(f"{result.text}\n")
        case "srt" | "vtt" as kind:
            media = "text/vtt" if kind == "vtt" else "text/plain"
            return Response(format_subtitles(result, kind), media_type=media)
        case "verbose_json":
            return JSONResponse(_verbose_json(result, form))
        case "sonant_json":
            texts = [hyp.text for hyp in result.alternatives]
            cues = {kind: format_subtitles(result, kind) for kind in ("srt", "vtt")}
            return JSONResponse(_transcript_json(result) | {"alternatives": texts} | cues)
    return JSONResponse(_plain_json(result, form) | _usage_json(result))


def _transcript_json(result: Transcript) -> dict[str, Any]:
    words = [vars(word).copy() for word in result.words]
    return {"duration": result.duration, "text": result.text, "words": words} | _lost_json(result)


def _lost_json(result: Transcript) -> dict[str, Any]:
    return {"lost": result.lost} if result.lost else {}


def _log_prob(word: Word) -> float:
    return round(math.log(max(word.confidence, 1e-4)), 4)


def _plain_json(result: Transcript, form: TranscriptionForm) -> dict[str, Any]:
    body: dict[str, Any] = {"text": result.text}
    if form.include:
        body["logprobs"] = [
            {"token": word.word, "bytes": list(word.word.encode()), "logprob": _log_prob(word)}
            for word in result.words
        ]
    return body | _lost_json(result)


def _usage_json(result: Transcript) -> dict[str, Any]:
    return {"usage": {"type": "duration", "seconds": math.ceil(result.duration)}}


def _verbose_json(result: Transcript, form: TranscriptionForm) -> dict[str, Any]:
    granularities = form.timestamp_granularities or ("segment",)
    body: dict[str, Any] = {"task": "transcribe", "language": form.language}
    body |= _transcript_json(result) | _usage_json(result)
    if "word" not in granularities:
        del body["words"]
    if "segment" in granularities:
        body["segments"] = _segments_json(result)
    return body


def _segments_json(result: Transcript) -> list[dict[str, Any]]:
    """Return the subtitle cues as segments, with zeros for the fields that only Whisper has."""
    segments = []
    for index, cue in enumerate(make_subtitle_cues(result.words, result.duration)):
        text = cue.text.replace("\n", " ")
        encoded = text.encode()
        scores = [_log_prob(word) for word in result.words if cue.start < word.end <= cue.end]
        segments.append(
            {"id": index, "start": round(cue.start, 3), "end": round(cue.end, 3), "text": text}
            | {"avg_logprob": round(sum(scores) / max(len(scores), 1), 4)}
            | {"compression_ratio": round(len(encoded) / len(zlib.compress(encoded)), 4)}
            | {"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0}
        )
    return segments


def _sse_response(result: Transcript, form: TranscriptionForm) -> Response:
    """Return the finished transcript as server-sent events, with one delta for each word."""
    events, text, start = list[dict[str, Any]](), result.text, 0
    for word in result.words:
        end = text.index(word.word, start) + len(word.word)
        events.append({"type": "transcript.text.delta", "delta": text[start:end]})
        start = end
    events.append({"type": "transcript.text.done"} | _plain_json(result, form))
    lines = [f"data: {json.dumps(event)}\n\n" for event in events]
    return Response("".join(lines) + "data: [DONE]\n\n", media_type="text/event-stream")


class StreamParams(RequestFields):
    """The query parameters of the WebSocket: the encoding, the rate in Hz, and punctuation."""

    encoding: Literal["pcm16", "mulaw"] = "pcm16"
    rate: int | None = None
    punctuate: bool | None = None


class _AudioBuffer:
    """The received audio that is not yet transcribed. When it is full, the sender has to wait."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._changed = asyncio.Condition()
        self._is_closed = False

    async def put(self, chunk: bytes) -> None:
        async with self._changed:
            self._data += chunk
            self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._data) < guard.MAX_MESSAGE_BYTES)

    async def close(self) -> None:
        async with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    async def take(self, max_bytes: int) -> bytes:
        """Wait for audio, and take up to `max_bytes` of it. Return no bytes once it has ended."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._data or self._is_closed)
            chunk = bytes(self._data[:max_bytes])
            del self._data[:max_bytes]
            self._changed.notify_all()
            return chunk


class WebSocketHandler:
    """Serves `/v1/audio/stream`, which receives samples and sends partial and final results."""

    def __init__(self, engine: BatchingEngine, metrics: ServerMetrics) -> None:
        self._engine, self._audio_seconds = engine, metrics.audio_seconds.labels("stream")
        self._executor = ThreadPoolExecutor(1)  # The steps are too small to gain from more.
        self._readers: dict[asyncio.Task[None], asyncio.Event] = {}
        """The receiving task of each open stream, and an event that is set when it is finished."""

    async def shutdown(self) -> None:
        """End every stream's audio, and wait until each has been sent its last words."""
        for reader in self._readers:
            reader.cancel()
        waits = [done.wait() for done in self._readers.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*waits), guard.IDLE_SECONDS)

    async def handle(self, socket: WebSocket) -> None:
        """Serve one connection until its audio ends, it fails, or the server shuts down."""
        await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
        buffer = _AudioBuffer()
        reader = asyncio.create_task(_receive_audio(socket, buffer))
        self._readers[reader] = asyncio.Event()
        with suppress(WebSocketDisconnect):
            try:
                await self._transcribe(socket, buffer)
                await asyncio.wait([reader])
                if not reader.cancelled():
                    reader.result()
                await socket.send_json({"type": "done"})
                await socket.close(1001 if reader.cancelled() else 1000)  # 1001 is "going away".
            except (ApiError, SonantError) as error:
                api_error = error if isinstance(error, ApiError) else ApiError(400, str(error))
                await socket.send_json({"type": "error"} | api_error.body())
                await socket.close(1008)  # "Policy violation".
            finally:
                reader.cancel()
                self._readers.pop(reader).set()

    async def _transcribe(self, socket: WebSocket, buffer: _AudioBuffer) -> None:
        params = parse_fields(StreamParams, dict(socket.query_params))
        is_mulaw = params.encoding == "mulaw"
        sample_bytes, default_rate = (1, _TELEPHONE_RATE) if is_mulaw else (2, DEFAULT_SAMPLE_RATE)
        sample_rate = default_rate if params.rate is None else params.rate
        loop = asyncio.get_running_loop()
        recognizer = _with_punctuation(self._engine.recognizer, params.punctuate)
        stream: TranscriptStream = await loop.run_in_executor(
            self._executor, recognizer.stream, sample_rate
        )

        async def send_results(step: Callable[..., list[LiveTranscript]], *args: object) -> None:
            for result in await loop.run_in_executor(self._executor, step, *args):
                kind = "final" if result.is_final else "partial"
                await socket.send_json({"type": kind} | _transcript_json(result))

        await socket.send_json({"type": "ready", "look_ahead_seconds": stream.look_ahead_seconds})
        while chunk := await buffer.take(_MAX_FEED_SECONDS * sample_rate * sample_bytes):
            await send_results(stream.feed, _decode_mulaw(chunk) if is_mulaw else chunk)
            self._audio_seconds.inc(len(chunk) / sample_bytes / sample_rate)
        await send_results(stream.close)


async def _receive_audio(socket: WebSocket, buffer: _AudioBuffer) -> None:
    """Copy the client's audio into `buffer`, until it sends `end` or disconnects."""
    try:
        while True:
            async with asyncio.timeout(guard.IDLE_SECONDS):
                message = await socket.receive()
            if message["type"] == "websocket.disconnect" or message.get("text") == "end":
                return
            if message.get("bytes") is None:
                raise ApiError(400, "Send samples as binary messages, and then the text: end")
            await buffer.put(message["bytes"])
    except TimeoutError:
        reason = f"No audio came for {guard.IDLE_SECONDS:g} seconds. Connect again."
        raise ApiError(408, reason) from None
    finally:
        await buffer.close()


def _decode_mulaw(chunk: bytes) -> object:
    raw = {"format": "RAW", "subtype": "ULAW", "samplerate": _TELEPHONE_RATE, "channels": 1}
    return soundfile.read(io.BytesIO(chunk), dtype="float32", **raw)[0]
