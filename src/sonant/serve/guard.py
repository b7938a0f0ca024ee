"""What the server takes on, and how it says no.

Who may call, and how much they may send. Every request passes here before it is read.

Reading a form, and finding whether its file is audio within the limits.
"""

import asyncio
import hmac
import ipaddress
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders, UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sonant.audio.io import MAX_READ_SAMPLES, Audio, AudioSpan, read_blocks
from sonant.serve.engine import ServerMetrics
from sonant.utils.console import format_duration
from sonant.utils.errors import SonantError

MAX_UPLOAD_BYTES = 25 << 20
MAX_UPLOAD_SECONDS = 1800.0
MAX_REQUESTS = 64
"""Uploads that are arriving, waiting or being heard."""
MAX_STREAMS = 64
MAX_MESSAGE_BYTES = 1 << 20
IDLE_SECONDS = 60.0
"""For the next part of an upload or of a stream."""
MAX_FIELD_CHARS = 2000
"""Of a prompt and its keywords, or of a correction."""

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param = status, param

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": None}}


_KEY_PROTOCOL = "key."  # A browser's WebSocket has no headers, so the key is a subprotocol, in hex.
_FORM_OVERHEAD_BYTES = 1 << 16  # What a form adds to its file.
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def error_response(refusal: ApiError) -> Response:
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return JSONResponse(refusal.body(), refusal.status, headers)


def _too_large_error() -> ApiError:
    limit = f"{MAX_UPLOAD_BYTES >> 20} MB"
    return ApiError(413, f"The upload is over the limit of {limit}. Compress or cut it.", "file")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, key: str | None, metrics: ServerMetrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics
        self._in_flight = Counter[str]()  # By kind of request.
        metrics.uploads.set_function(lambda: self._in_flight["POST"])
        metrics.streams.set_function(lambda: self._in_flight["websocket"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started, kind = time.perf_counter(), scope.get("method", "websocket")

        async def noted(message: Message) -> None:
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        if refusal := self._check_access(
            scope, headers := Headers(scope=scope)
        ) or self._check_limits(kind, headers):
            return await error_response(refusal)(scope, receive, noted)
        self._in_flight[kind] += 1
        try:
            await self._app(scope, _limit_body(receive) if kind == "POST" else receive, noted)
        finally:
            self._in_flight[kind] -= 1

    def _check_access(self, scope: Scope, headers: Headers) -> ApiError | None:
        host = headers.get("host", "").lower()
        try:
            name, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", ""))
        except ValueError:
            return ApiError(400, "The Host or Origin header is malformed. Correct it.")
        # Another site's name can be pointed at this machine. With a key, that gains it nothing.
        if not (self._key or is_loopback(name or "")):
            return ApiError(403, "With no API key, this server answers only as localhost.")
        if "origin" in headers and origin.netloc.lower() != host:
            return ApiError(403, "Other sites' pages may not call this server. Use its own page.")
        is_public = scope["path"] in ("/", "/health") or scope["path"].startswith("/page/")
        if not self._key or is_public:
            return None
        offered = [headers.get("authorization", ""), *scope.get("subprotocols", ())]
        valid = f"Bearer {self._key}", _KEY_PROTOCOL + self._key.encode().hex()
        if any(hmac.compare_digest(a.encode(), b.encode()) for a in offered for b in valid):
            return None
        return ApiError(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.")

    def _check_limits(self, kind: str, headers: Headers) -> ApiError | None:
        if int(headers.get("content-length", 0)) > MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES:
            return _too_large_error()
        most = {"POST": MAX_REQUESTS, "websocket": MAX_STREAMS}.get(kind)
        if most is not None and self._in_flight[kind] >= most:
            return ApiError(429, f"The server is busy with its limit of {most}. Try again shortly.")
        return None


def _limit_body(receive: Receive) -> Receive:
    """A body need not state its length, and its sender may fall silent."""
    size, is_whole = 0, False

    async def bounded() -> Message:
        nonlocal size, is_whole
        try:
            async with asyncio.timeout(None if is_whole else IDLE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, "The upload stopped before its end. Send it again.") from None
        size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
        if size > MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES:
            raise _too_large_error()
        return message

    return bounded


_INLINE_DECODE_BYTES = 1 << 18  # Decoding this much takes less than handing it to another thread.


class RequestFields(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


_F = TypeVar("_F", bound=RequestFields)


def parse_fields(kind: type[_F], values: dict[str, Any]) -> _F:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name, is_unknown = str(first["loc"][0]), first["type"] == "extra_forbidden"
        reason = "sonant does not take this. Leave it out" if is_unknown else first["msg"]
        raise ApiError(400, f"{name}: {reason.removeprefix('Value error, ')}.", name) from None


async def read_form(request: Request, kind: type[_F]) -> tuple[_F, bytes, str]:
    """Its fields, and its file's content and name. A name that ends in `[]` is a list's."""
    async with request.form(max_files=1, max_fields=200) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise ApiError(400, "There is no file. Send one in a multipart form.", "file")
        if (file.size or 0) > MAX_UPLOAD_BYTES:
            raise _too_large_error()
        values: dict[str, Any] = {}
        for name in form.keys() - {"file"}:
            is_list = name.endswith("[]") or _is_list(kind, name)
            values[name.removesuffix("[]")] = form.getlist(name) if is_list else form[name]
        return parse_fields(kind, values), await file.read(), file.filename or ""


def _is_list(kind: type[RequestFields], name: str) -> bool:
    return name in kind.model_fields and kind.model_fields[name].default == ()


def read_upload_blocks(content: bytes, most_seconds: float) -> Iterator[Audio]:
    """It stops as soon as a limit is passed, whatever the file's header says."""
    seconds = samples = 0.0
    try:
        for block in read_blocks(AudioSpan.of(content), warn=False):
            assert isinstance(block, Audio)
            seconds += block.seconds
            samples += (block.samples if block.multichannel is None else block.multichannel).size
            if seconds > most_seconds or samples > MAX_READ_SAMPLES:
                limit = f"{format_duration(most_seconds)} or {MAX_READ_SAMPLES:,} samples"
                raise ApiError(413, f"The audio is over the limit of {limit}. Cut it up.", "file")
            yield block
    except SonantError as error:
        raise ApiError(400, f"The {str(error).removeprefix('the ')}", "file") from None


async def validate_upload(content: bytes) -> Audio | bytes:
    """A short recording stays decoded. A long one is decoded again, a part at a time."""
    blocks = read_upload_blocks(content, MAX_UPLOAD_SECONDS)
    if len(content) <= _INLINE_DECODE_BYTES and content.startswith((b"RIFF", b"fLaC")):
        first, second = next(blocks), next(blocks, None)
    else:
        first, second = await run_in_threadpool(lambda: (next(blocks), next(blocks, None)))
    if second is None:
        return first
    await run_in_threadpool(deque, blocks, 0)
    return content
