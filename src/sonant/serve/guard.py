"""Access control, request limits and the validation of forms and uploads.

Every request passes through `GuardMiddleware` before its body is read. Errors have the same JSON
shape as in OpenAI's API.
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
"""The most uploads that may be arriving, waiting or being transcribed at once."""
MAX_STREAMS = 64
MAX_MESSAGE_BYTES = 1 << 20
"""The size limit of one WebSocket message."""
IDLE_SECONDS = 60.0
"""How long the server waits for the next part of an upload or a stream."""
MAX_FIELD_CHARS = 2000
"""The length limit of a prompt with its keywords, or of a correction's text."""

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

_KEY_PROTOCOL = "key."
"""A browser's WebSocket cannot set headers, so it sends this and the hex key as a subprotocol."""
_FORM_OVERHEAD_BYTES = 1 << 16
"""The allowance for what a multipart form adds to its file."""
_INLINE_DECODE_BYTES = 1 << 18
"""Decoding this much takes less time than handing it to another thread."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class ApiError(Exception):
    """An error for the client, with its HTTP status and the name of the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param = status, param

    def body(self) -> dict[str, Any]:
        """Return the error as JSON, in the shape that OpenAI's clients expect."""
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": None}}


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def error_response(error: ApiError) -> Response:
    """Build the HTTP response for an error."""
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return JSONResponse(error.body(), error.status, headers)


def _too_large_error() -> ApiError:
    limit = f"{MAX_UPLOAD_BYTES >> 20} MB"
    return ApiError(413, f"The upload is over the limit of {limit}. Compress or cut it.", "file")


class GuardMiddleware:
    """ASGI middleware for access control, request limits, security headers and request metrics."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: ServerMetrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics
        self._in_flight = Counter[str]()  # Keyed by HTTP method, or "websocket".
        metrics.uploads.set_function(lambda: self._in_flight["POST"])
        metrics.streams.set_function(lambda: self._in_flight["websocket"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        kind = scope.get("method", "websocket")

        async def send_with_headers(message: Message) -> None:
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        headers = Headers(scope=scope)
        error = self._check_access(scope, headers) or self._check_limits(kind, headers)
        if error:
            return await error_response(error)(scope, receive, send_with_headers)
        self._in_flight[kind] += 1
        try:
            receive = _limit_body(receive) if kind == "POST" else receive
            await self._app(scope, receive, send_with_headers)
        finally:
            self._in_flight[kind] -= 1

    def _check_access(self, scope: Scope, headers: Headers) -> ApiError | None:
        """Check the Host and Origin headers and the API key, and return the error if one fails."""
        host = headers.get("host", "").lower()
        try:
            name, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", ""))
        except ValueError:
            return ApiError(400, "The Host or Origin header is malformed. Correct it.")
        # This stops DNS rebinding. With a key, such an attack gains nothing.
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
        limit = {"POST": MAX_REQUESTS, "websocket": MAX_STREAMS}.get(kind)
        if limit is not None and self._in_flight[kind] >= limit:
            return ApiError(429, f"The server is busy with its limit of {limit}. Try again soon.")
        return None


def _limit_body(receive: Receive) -> Receive:
    """Wrap `receive` with a size limit and a timeout, since a body need not state its length."""
    size, is_complete = 0, False

    async def receive_within_limits() -> Message:
        nonlocal size, is_complete
        try:
            async with asyncio.timeout(None if is_complete else IDLE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, "The upload stopped before its end. Send it again.") from None
        size += len(message.get("body", b""))
        is_complete = not message.get("more_body")
        if size > MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES:
            raise _too_large_error()
        return message

    return receive_within_limits


class RequestFields(BaseModel):
    """The base class for the fields of a form or a query string. Unknown fields are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)


_F = TypeVar("_F", bound=RequestFields)


def parse_fields(schema: type[_F], values: dict[str, Any]) -> _F:
    """Validate `values` against `schema`, and raise `ApiError` for the first invalid field."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name, is_unknown = str(first["loc"][0]), first["type"] == "extra_forbidden"
        reason = "sonant does not take this. Leave it out" if is_unknown else first["msg"]
        raise ApiError(400, f"{name}: {reason.removeprefix('Value error, ')}.", name) from None


async def read_form(request: Request, schema: type[_F]) -> tuple[_F, bytes, str]:
    """Read a multipart form, and return its fields, its file's content and the file's name.

    A field whose name ends in `[]` is a list.
    """
    async with request.form(max_files=1, max_fields=200) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, "There is no file. Send one in a multipart form.", "file")
        if (file.size or 0) > MAX_UPLOAD_BYTES:
            raise _too_large_error()
        values: dict[str, Any] = {}
        for name in form.keys() - {"file"}:
            is_list = name.endswith("[]") or _is_list(schema, name)
            values[name.removesuffix("[]")] = form.getlist(name) if is_list else form[name]
        return parse_fields(schema, values), await file.read(), file.filename or ""


def _is_list(schema: type[RequestFields], name: str) -> bool:
    return name in schema.model_fields and schema.model_fields[name].default == ()


def read_upload_blocks(content: bytes, max_seconds: float) -> Iterator[Audio]:
    """Decode an upload, and fail as soon as it passes a limit, whatever its header says."""
    seconds = samples = 0.0
    try:
        for block in read_blocks(AudioSpan.of(content), warn=False):
            assert isinstance(block, Audio)
            seconds += block.seconds
            samples += (block.samples if block.multichannel is None else block.multichannel).size
            if seconds > max_seconds or samples > MAX_READ_SAMPLES:
                limit = f"{format_duration(max_seconds)} or {MAX_READ_SAMPLES:,} samples"
                raise ApiError(413, f"The audio is over the limit of {limit}. Cut it up.", "file")
            yield block
    except SonantError as error:
        raise ApiError(400, f"The {str(error).removeprefix('the ')}", "file") from None


async def validate_upload(content: bytes) -> Audio | bytes:
    """Check that an upload is audio within the limits, and return what to transcribe.

    A short recording is returned decoded. A long one is returned as bytes, to be decoded again
    block by block.
    """
    blocks = read_upload_blocks(content, MAX_UPLOAD_SECONDS)
    if len(content) <= _INLINE_DECODE_BYTES and content.startswith((b"RIFF", b"fLaC")):
        first, second = next(blocks), next(blocks, None)
    else:
        first, second = await run_in_threadpool(lambda: (next(blocks), next(blocks, None)))
    if second is None:
        return first
    await run_in_threadpool(deque, blocks, 0)  # Check the remaining blocks without keeping them.
    return content
