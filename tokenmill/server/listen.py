"""Run the application under uvicorn, until a signal drains it."""

import gc
import logging
import os
import socket
from contextlib import suppress
from dataclasses import replace

import platformdirs
import uvicorn

from tokenmill.errors import RequestError
from tokenmill.server.app import create_app
from tokenmill.server.config import API_KEY_VARIABLE, ServerConfig
from tokenmill.server.guard import is_loopback

_log = logging.getLogger("tokenmill.server")
# Longer than clients and load balancers keep a connection, so that none is closed as it is used.
_KEEP_ALIVE_SECONDS = 75


def listen(
    config: ServerConfig, host: str, port: int, api_key: str | None, drain_seconds: int
) -> None:
    if api_key is None and not is_loopback(host):
        raise RequestError(
            f"Other machines could reach {host}, so it needs an API key; set {API_KEY_VARIABLE} "
            "or pass --api-key-file."
        )
    with _bind(host, port) as listener:  # first, since loading a model may take minutes
        port = listener.getsockname()[1]
        if config.batch_folder is None:
            folder = platformdirs.user_data_path("tokenmill") / "batches" / str(port)
            config = replace(config, batch_folder=str(folder))
        app = create_app(config, api_key)
        for model in app.state.service.models.all:
            _log.info("Serving %s for %s.", model.name, model.task_name)
        settings = uvicorn.Config(
            app,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,  # it would quote paths and query strings
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        gc.freeze()
        shown_host = f"[{host}]" if ":" in host else host
        _log.info("Listening on http://%s:%d", shown_host, port)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
            uvicorn.Server(settings).run([listener])
    _log.info("Stopped.")


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise RequestError(
            f"Cannot listen on {host} port {port} ({cause}); choose another --host or --port."
        ) from None
