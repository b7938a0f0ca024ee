"""The `serve` command, which starts the HTTP and WebSocket server."""

import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sonant.cli.options import DEFAULT_DECODING, DecodingOptions, Encoding, Plugins, set_threads
from sonant.utils.console import log
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.files import absolute_data_path
from sonant.utils.parallel import default_num_threads


def serve(
    model: str,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: Annotated[str | None, Parameter(env_var="SONANT_API_KEY")] = None,
    punctuate: bool = False,
    learn: bool = False,
    corrections: Path | None = None,
    valid: str | None = None,
    tolerance: float | None = None,
    plugins: Plugins = (),
    encoding: Encoding = None,
    decoding: DecodingOptions = DEFAULT_DECODING,
) -> None:
    """Serve a model through an OpenAI-compatible API, a streaming WebSocket and a web page.

    Args:
        model: A run folder, a .sonant file, or hf:NAME. It is never changed.
        port: The port to listen on. With 0, any free port is used. Default: 8000.
        host: The address to listen on. Any address but loopback needs an API key. Default:
            127.0.0.1.
        api_key: The key that clients must send with each request.
        punctuate: Restore capitals and punctuation, unless a request asks not to.
        learn: Let clients submit corrected transcripts, and adapt the model to them.
        corrections: The folder that stores the corrections. By default, it is kept with the model.
        valid: The validation data that a correction must not make worse. Default: the run's
            validation set.
        tolerance: How many percentage points the validation WER may rise. With inf, no validation
            data is needed. Default: 1.
    """
    adapting: dict[str, object] = {}
    if valid is not None:
        adapting["valid"] = valid and absolute_data_path(valid)
    if tolerance is not None:
        adapting["tolerance"] = tolerance
    if not learn and (adapting or corrections):
        raise SonantError(f"--{next(iter(adapting), 'corrections')} needs --learn. Add it.")
    if tolerance is not None and not tolerance >= 0:
        raise SonantError("--tolerance must be at least 0. Raise it.")
    if learn and (decoding.head or decoding.lm or decoding.lexicon):
        raise SonantError(
            "--learn checks corrections with the model's own head, LM and lexicon. Leave out "
            "--head, --lm and --lexicon, or store them in the model with sonant tune."
        )
    for module in ("fastapi", "prometheus_client", "python_multipart", "uvicorn", "websockets"):
        import_extra(module, "serve")
    from sonant.corpus.options import Reading
    from sonant.serve.engine import CONCURRENT_BATCHES
    from sonant.serve.server import default_corrections_dir, open_server

    if decoding.threads is None:
        set_threads(max(default_num_threads() // CONCURRENT_BATCHES, 1))
    if valid:
        adapting["reading"] = Reading(encoding=encoding)
    folder = (corrections or default_corrections_dir(model)) if learn else None
    load = partial(
        decoding.load_recognizer, plugins=plugins, encoding=encoding, punctuate=punctuate
    )
    with open_server(
        model, load, host=host, port=port, key=api_key, corrections=folder, adapting=adapting
    ) as server:
        print(server.url, flush=True)
        if folder:
            log.info("Corrections are kept in %s", folder)
        log.info("Open that address in a browser. Press Ctrl-C to stop.")
        # Once it has finished its requests, uvicorn raises the signal again.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            server.serve_forever()
