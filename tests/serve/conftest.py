"""Real servers, on free loopback ports."""

import threading
import time
from contextlib import ExitStack

import pytest

import sonant
from sonant.serve.server import open_server


@pytest.fixture
def serving():
    """Starts a server, and returns it. Its `stop` waits until it has finished."""
    with ExitStack() as everything:

        def start(model, load=sonant.load, **options):
            stack = everything.enter_context(ExitStack())
            server = stack.enter_context(open_server(str(model.path), load, **options))
            (thread := threading.Thread(target=server.serve_forever)).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            server.stop = stack.close
            return server

        yield start
