"""`serve`."""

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
    learn: bool = False,
    corrections: Path | None = None,
    valid: str | None = None,
    tolerance: float | None = None,
    plugins: Plugins = (),
    encoding: Encoding = None,
    decoding: DecodingOptions = DEFAULT_DECODING,
) -> None:
    """Serve a model to OpenAI's clients, to live streams and to a web page.

    Args:
        model: A run folder, a .sonant file, or hf:NAME. It is never changed.
        port: 8000, or with 0 any that is free.
        host: The address to listen on. Any but this machine's own needs an API key.
        api_key: What callers must send.
        learn: Let callers teach it corrections.
        corrections: The folder that keeps those. By default, it is with the model.
        valid: Data that a correction must not make worse. By default, what the run validated on.
        tolerance: By how many points its WER may rise (1). With inf, no such data is needed.
    """
    adapting: dict[str, object] = {
        "valid": valid and absolute_data_path(valid),
        "tolerance": tolerance,
    }
    adapting = {name: value for name, value in adapting.items() if value is not None}
    if not learn and (options := [*adapting, *["corrections"] * bool(corrections)]):
        raise SonantError(f"--{options[0]} needs --learn. Add it.")
    if tolerance is not None and not tolerance >= 0:
        raise SonantError("--tolerance starts at 0. Raise it.")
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
    folder = corrections or default_corrections_dir(model) if learn else None
    load = partial(decoding.load_recognizer, plugins=plugins, encoding=encoding)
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
