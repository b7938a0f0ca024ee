"""The FastAPI application and its routes, and starting and stopping the server."""

import mimetypes
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sonant.model.file_format import find_model_file
from sonant.recognition.recognizer import Recognizer
from sonant.serve import guard, transcription
from sonant.serve.corrections import CorrectionLearner, CorrectionStore
from sonant.serve.engine import BatchingEngine, ServerMetrics
from sonant.serve.guard import ApiError, error_response
from sonant.serve.transcription import WebSocketHandler
from sonant.utils.errors import SonantError

_PAGE_DIR = Path(__file__).with_name("page")
mimetypes.add_type("text/javascript", ".js")  # Windows may have registered it as plain text.


class _CorrectionForm(guard.RequestFields):
    """The fields of `POST /v1/corrections`, besides its file."""

    text: str = Field(max_length=guard.MAX_FIELD_CHARS)


def _create_app(
    name: str,
    engine: BatchingEngine,
    streams: WebSocketHandler,
    learner: CorrectionLearner | None,
    metrics: ServerMetrics,
    key: str | None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from other sites.
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sonant"}
    card |= {"streams": engine.recognizer.can_stream, "learns": bool(learner)}
    card |= {
        "can_punctuate": engine.recognizer.can_punctuate,
        "punctuates": engine.recognizer.punctuates,
    }

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await transcription.handle_transcription(request, engine, metrics)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        if model != name:
            raise ApiError(404, f"The only model here is '{name}'.", "model")
        return card

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return FileResponse(_PAGE_DIR / "index.html")

    app.add_api_websocket_route("/v1/audio/stream", streams.handle)
    app.include_router(_corrections_router(learner))
    app.mount("/page", StaticFiles(directory=_PAGE_DIR))
    for kind in (ApiError, SonantError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_exception)
    app.add_middleware(guard.GuardMiddleware, key=key, metrics=metrics)
    return app


def _corrections_router(learner: CorrectionLearner | None) -> APIRouter:
    router = APIRouter(prefix="/v1/corrections")

    def require_learner() -> CorrectionLearner:
        if not learner:
            raise ApiError(404, "This server does not learn. Start it with --learn.")
        return learner

    @router.get("")
    def list_corrections() -> dict[str, Any]:
        return require_learner().list_corrections()

    @router.post("", status_code=202)
    async def add_correction(request: Request) -> dict[str, Any]:
        submit = require_learner().submit
        form, content, name = await guard.read_form(request, _CorrectionForm)
        return await run_in_threadpool(submit, content, form.text, name)

    @router.delete("/{number}")
    def undo(number: str) -> dict[str, Any]:
        if not (number.isdecimal() and len(number) < 10):
            raise ApiError(404, "There is no correction with that id. List them first.")
        return require_learner().undo(int(number))

    return router


async def _handle_exception(_: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case SonantError():
            return error_response(ApiError(400, str(error)))
        case HTTPException():
            return error_response(ApiError(error.status_code, error.detail))
        case ClientDisconnect():
            return error_response(ApiError(499, "The client has disconnected."))
    return error_response(ApiError(500, "The server failed. Its log says why."))


class AsrServer(uvicorn.Server):
    """A uvicorn server on an open socket, which lets live streams finish when it stops."""

    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, streams: WebSocketHandler
    ) -> None:
        super().__init__(config)
        self._listener, self._streams = listener, streams
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def serve_forever(self) -> None:
        """Handle requests until the process is interrupted or `should_exit` is set."""
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, and finish the streams, which uvicorn alone would cut off."""
        for server in self.servers:
            server.close()
        await self._streams.shutdown()
        await super().shutdown(sockets)


def default_corrections_dir(model: str) -> Path:
    """Return the folder for corrections: inside a run folder, or beside a model file."""
    if not find_model_file(model):
        return Path("corrections")
    path = Path(model).expanduser()
    return path / "corrections" if path.is_dir() else path.with_name(f"{path.stem}-corrections")


@contextmanager
def open_server(
    model: str,
    load: Callable[[str], Recognizer],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    key: str | None = None,
    corrections: Path | None = None,
    adapting: Mapping[str, Any] | None = None,
) -> Iterator[AsrServer]:
    """Bind the socket, load the model with `load`, and yield a server that is ready to run.

    Given a `corrections` folder, the server learns from corrections, and `adapting` holds further
    arguments for `sonant.adapt`.
    """
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise SonantError("The API key is empty, or not plain ASCII without spaces. Change it.")
    if not (key or guard.is_loopback(host)):
        raise SonantError(
            f"Other machines could reach --host {host}. Set SONANT_API_KEY, or pass --api-key."
        )
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        metrics = ServerMetrics()
        history = learner = None
        if corrections:
            history = CorrectionStore(corrections.expanduser().absolute(), model)
            stack.enter_context(closing(history))
        engine = BatchingEngine(load(history.latest_model if history else model), metrics)
        if history:
            learner = CorrectionLearner(history, engine, load, adapting)
            stack.enter_context(closing(learner))
        name = Path(os.path.abspath(model)).name.removesuffix(".sonant")
        streams = WebSocketHandler(engine, metrics)
        config = uvicorn.Config(
            _create_app(name, engine, streams, learner, metrics, key),
            log_level="warning",
            ws_max_size=guard.MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            proxy_headers=False,
        )
        yield AsrServer(config, listener, streams)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SonantError(
            f"Cannot listen on {host}, port {port} ({reason}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
