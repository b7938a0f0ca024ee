"""Starting and stopping."""

import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import uvicorn

from sonant.errors import SonantError
from sonant.model.files import model_path
from sonant.recognition.recognizer import Recognizer
from sonant.serve import limits
from sonant.serve.app import make_app
from sonant.serve.engine import Engine
from sonant.serve.guard import is_loopback
from sonant.serve.history import History
from sonant.serve.learning import Learner
from sonant.serve.live import Streams
from sonant.serve.metrics import Metrics


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket, streams: Streams) -> None:
        super().__init__(config)
        self._listener, self._streams = listener, streams
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def until_stopped(self) -> None:
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn answers the requests that it has, but would cut the streams off."""
        for one in self.servers:
            one.close()
        await self._streams.finish()
        await super().shutdown(sockets)


def usual_corrections(model: str) -> Path:
    if not model_path(model):
        return Path("corrections")
    path = Path(model).expanduser()
    return path / "corrections" if path.is_dir() else path.with_name(f"{path.stem}-corrections")


@contextmanager
def opened(
    model: str,
    load: Callable[[str], Recognizer],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    key: str | None = None,
    corrections: Path | None = None,
    adapting: Mapping[str, Any] | None = None,
) -> Iterator[Server]:
    """A server that is ready to run. With a folder for `corrections`, it learns, and
    `adapting` has further arguments of `sonant.adapt`."""
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise SonantError("The API key is empty, or not plain ASCII without spaces. Change it.")
    if not (key or is_loopback(host)):
        raise SonantError(
            f"Other machines could reach --host {host}. Set SONANT_API_KEY, or pass --api-key."
        )
    with ExitStack() as stack:
        listener, metrics = stack.enter_context(_listen(host, port)), Metrics()
        history = learner = None
        if corrections:
            history = History(corrections.expanduser().absolute(), model)
            stack.enter_context(closing(history))
        engine = Engine(load(history.model if history else model), metrics)
        if history:
            learner = stack.enter_context(closing(Learner(history, engine, load, adapting)))
        name = Path(os.path.abspath(model)).name.removesuffix(".sonant")
        streams = Streams(engine, metrics)
        config = uvicorn.Config(
            make_app(name, engine, streams, learner, metrics, key),
            log_level="warning",
            ws_max_size=limits.MESSAGE_BYTES,
            ws_per_message_deflate=False,
            proxy_headers=False,
        )
        yield Server(config, listener, streams)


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
