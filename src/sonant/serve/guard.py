"""Who may call, and how much they may send. Every request passes here before it is read."""

import asyncio
import hmac
import ipaddress
import time
from collections import Counter
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sonant.serve import limits
from sonant.serve.limits import Refusal
from sonant.serve.metrics import Metrics

_KEY_PROTOCOL = "key."  # A browser's WebSocket has no headers, so the key is a subprotocol, in hex.
_FORM_BYTES = 1 << 16  # What a form adds to its file.
_HEADERS = {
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


def answer(refusal: Refusal) -> Response:
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return JSONResponse(refusal.body(), refusal.status, headers)


def too_large() -> Refusal:
    limit = f"{limits.UPLOAD_BYTES >> 20} MB"
    return Refusal(413, f"The upload is over the limit of {limit}. Compress or cut it.", "file")


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics
        self._open = Counter[str]()  # By kind of request.
        metrics.uploads.set_function(lambda: self._open["POST"])
        metrics.streams.set_function(lambda: self._open["websocket"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started, kind = time.perf_counter(), scope.get("method", "websocket")

        async def noted(message: Message) -> None:
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message).update(_HEADERS)
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        if refusal := self._stranger(scope, headers := Headers(scope=scope)) or self._excess(
            kind, headers
        ):
            return await answer(refusal)(scope, receive, noted)
        self._open[kind] += 1
        try:
            await self._app(scope, _bounded(receive) if kind == "POST" else receive, noted)
        finally:
            self._open[kind] -= 1

    def _stranger(self, scope: Scope, headers: Headers) -> Refusal | None:
        host = headers.get("host", "").lower()
        try:
            name, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", ""))
        except ValueError:
            return Refusal(400, "The Host or Origin header is malformed. Correct it.")
        # Another site's name can be pointed at this machine. With a key, that gains it nothing.
        if not (self._key or is_loopback(name or "")):
            return Refusal(403, "With no API key, this server answers only as localhost.")
        if "origin" in headers and origin.netloc.lower() != host:
            return Refusal(403, "Other sites' pages may not call this server. Use its own page.")
        is_public = scope["path"] in ("/", "/health") or scope["path"].startswith("/page/")
        if not self._key or is_public:
            return None
        offered = [headers.get("authorization", ""), *scope.get("subprotocols", ())]
        valid = f"Bearer {self._key}", _KEY_PROTOCOL + self._key.encode().hex()
        if any(hmac.compare_digest(a.encode(), b.encode()) for a in offered for b in valid):
            return None
        return Refusal(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.")

    def _excess(self, kind: str, headers: Headers) -> Refusal | None:
        if int(headers.get("content-length", 0)) > limits.UPLOAD_BYTES + _FORM_BYTES:
            return too_large()
        most = {"POST": limits.REQUESTS, "websocket": limits.STREAMS}.get(kind)
        if most is not None and self._open[kind] >= most:
            return Refusal(429, f"The server is busy with its limit of {most}. Try again shortly.")
        return None


def _bounded(receive: Receive) -> Receive:
    """A body need not state its length, and its sender may fall silent."""
    size, is_whole = 0, False

    async def bounded() -> Message:
        nonlocal size, is_whole
        try:
            async with asyncio.timeout(None if is_whole else limits.IDLE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, "The upload stopped before its end. Send it again.") from None
        size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
        if size > limits.UPLOAD_BYTES + _FORM_BYTES:
            raise too_large()
        return message

    return bounded
