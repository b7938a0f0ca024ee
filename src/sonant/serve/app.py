"""The routes, put together."""

import mimetypes
import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sonant.errors import SonantError
from sonant.serve import limits, transcriptions
from sonant.serve.engine import Engine
from sonant.serve.guard import Guard, answer
from sonant.serve.learning import Learner
from sonant.serve.limits import Refusal
from sonant.serve.live import Streams
from sonant.serve.metrics import Metrics
from sonant.serve.uploads import Fields, read_form

_PAGE = Path(__file__).with_name("page")
mimetypes.add_type("text/javascript", ".js")  # Windows may have it as plain text.


class _Told(Fields):
    text: str = Field(max_length=limits.FIELD_CHARACTERS)


def make_app(
    name: str,
    engine: Engine,
    streams: Streams,
    learner: Learner | None,
    metrics: Metrics,
    key: str | None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its own pages would load scripts from elsewhere.
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sonant"}
    card |= {"streams": engine.recognizer._can_stream, "learns": bool(learner)}

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await transcriptions.transcribe(request, engine, metrics)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        if model != name:
            raise Refusal(404, f"The only model here is '{name}'.", "model")
        return card

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def measured() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    app.add_api_websocket_route("/v1/audio/stream", streams.serve)
    app.include_router(_corrections(learner))
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (Refusal, SonantError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guard, key=key, metrics=metrics)
    return app


def _corrections(given: Learner | None) -> APIRouter:
    router = APIRouter(prefix="/v1/corrections")

    def learner() -> Learner:
        if not given:
            raise Refusal(404, "This server does not learn. Start it with --learn.")
        return given

    @router.get("")
    def listed() -> dict[str, Any]:
        return learner().listed()

    @router.post("", status_code=202)
    async def teach(request: Request) -> dict[str, Any]:
        own = learner()
        told, content, name = await read_form(request, _Told)
        return await run_in_threadpool(own.teach, content, told.text, name)

    @router.delete("/{number}")
    def undo(number: str) -> dict[str, Any]:
        if not (number.isdecimal() and len(number) < 10):
            raise Refusal(404, "There is no correction with that id. List them first.")
        return learner().undo(int(number))

    return router


async def _explain(_: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return answer(error)
        case SonantError():
            return answer(Refusal(400, str(error)))
        case HTTPException():
            return answer(Refusal(error.status_code, error.detail))
        case ClientDisconnect():
            return answer(Refusal(499, "The caller has gone."))
    return answer(Refusal(500, "The server failed. Its log says why."))
