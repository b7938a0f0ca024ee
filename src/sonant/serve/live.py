"""The WebSocket that takes samples as they are made, and answers with words."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import soundfile
from starlette.websockets import WebSocket, WebSocketDisconnect

from sonant.audio.live import USUAL_RATE
from sonant.errors import SonantError
from sonant.recognition.streaming import TranscriptStream
from sonant.recognition.transcript import LiveTranscript
from sonant.serve import limits
from sonant.serve.engine import Engine
from sonant.serve.limits import Refusal
from sonant.serve.metrics import Metrics
from sonant.serve.transcriptions import as_json
from sonant.serve.uploads import Fields, parsed

_PROTOCOL, _TELEPHONE_RATE = "sonant", 8000
_TURN_SECONDS = 2  # The most that one stream is given at a time, so that others get their turn.


class Format(Fields):
    encoding: Literal["pcm16", "mulaw"] = "pcm16"
    rate: int | None = None


class _Inbox:
    """What has come and is not heard yet. While that is much, the sender has to wait."""

    def __init__(self) -> None:
        self._held, self._changed, self._is_over = bytearray(), asyncio.Condition(), False

    async def put(self, piece: bytes) -> None:
        async with self._changed:
            self._held += piece
            self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._held) < limits.MESSAGE_BYTES)

    async def end(self) -> None:
        async with self._changed:
            self._is_over = True
            self._changed.notify_all()

    async def take(self, most: int) -> bytes:
        """Nothing, once it has ended and all is taken."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._held or self._is_over)
            piece = bytes(self._held[:most])
            del self._held[:most]
            self._changed.notify_all()
            return piece


class Streams:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._audio = engine, metrics.audio.labels("stream")
        self._thread = ThreadPoolExecutor(1)  # The steps are too small to gain from more.
        self._readers: dict[asyncio.Task[None], asyncio.Event] = {}

    async def finish(self) -> None:
        """End every stream's audio, and wait until each has been sent its last words."""
        for reader in self._readers:
            reader.cancel()
        waits = [done.wait() for done in self._readers.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*waits), limits.IDLE_SECONDS)

    async def serve(self, socket: WebSocket) -> None:
        await socket.accept(_PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None)
        inbox = _Inbox()
        self._readers[reader := asyncio.create_task(_read(socket, inbox))] = asyncio.Event()
        with suppress(WebSocketDisconnect):
            try:
                await self._hear(socket, inbox)
                await asyncio.wait([reader])
                if not reader.cancelled():
                    reader.result()
                await socket.send_json({"type": "done"})
                await socket.close(1001 if reader.cancelled() else 1000)
            except (Refusal, SonantError) as error:
                refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
                await socket.send_json({"type": "error"} | refusal.body())
                await socket.close(1008)
            finally:
                reader.cancel()
                self._readers.pop(reader).set()

    async def _hear(self, socket: WebSocket, inbox: _Inbox) -> None:
        given = parsed(Format, dict(socket.query_params))
        is_telephone = given.encoding == "mulaw"
        usual = _TELEPHONE_RATE if is_telephone else USUAL_RATE
        rate, loop = usual if given.rate is None else given.rate, asyncio.get_running_loop()
        stream: TranscriptStream = await loop.run_in_executor(
            self._thread, self._engine.recognizer.stream, rate
        )

        async def tell(step: Callable[..., list[LiveTranscript]], *given: object) -> None:
            for one in await loop.run_in_executor(self._thread, step, *given):
                kind = "final" if one.is_final else "partial"
                await socket.send_json({"type": kind} | as_json(one))

        await socket.send_json({"type": "ready", "look_ahead_seconds": stream.look_ahead_seconds})
        size = 1 if is_telephone else 2
        while piece := await inbox.take(_TURN_SECONDS * rate * size):
            await tell(stream.feed, _from_mulaw(piece) if is_telephone else piece)
            self._audio.inc(len(piece) / size / rate)
        await tell(stream.close)


async def _read(socket: WebSocket, inbox: _Inbox) -> None:
    try:
        while True:
            async with asyncio.timeout(limits.IDLE_SECONDS):
                message = await socket.receive()
            if message["type"] == "websocket.disconnect" or message.get("text") == "end":
                return
            if message.get("bytes") is None:
                raise Refusal(400, "Send samples as binary messages, and then the text: end")
            await inbox.put(message["bytes"])
    except TimeoutError:
        reason = f"No audio came for {limits.IDLE_SECONDS:g} seconds. Connect again."
        raise Refusal(408, reason) from None
    finally:
        await inbox.end()


def _from_mulaw(piece: bytes) -> object:
    raw = {"format": "RAW", "subtype": "ULAW", "samplerate": _TELEPHONE_RATE, "channels": 1}
    return soundfile.read(io.BytesIO(piece), dtype="float32", **raw)[0]
