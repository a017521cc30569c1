"""Run the application under uvicorn, until a signal drains it."""

import gc
import logging
import os
import resource
import socket
from contextlib import suppress
from dataclasses import replace

import platformdirs
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenmill.errors import RequestError
from tokenmill.server.app import create_app
from tokenmill.server.config import API_KEY_VARIABLE, ServerConfig
from tokenmill.server.guard import is_loopback

_log = logging.getLogger("tokenmill.server")
# Longer than clients and load balancers keep a connection, so that none is closed as it is used.
_KEEP_ALIVE_SECONDS = 75
_OPEN_FILES = 10240  # which macOS allows too
_MOST_HEADER_BYTES = 64 << 10


class _BoundedHeaders(HttpToolsProtocol):
    """uvicorn's fast parser would keep headers of any size, before any key is checked."""

    _header_bytes = 0  # that have arrived since the last end of headers, or piece of a body

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


def listen(
    config: ServerConfig, host: str, port: int, api_key: str | None, drain_seconds: int
) -> None:
    if api_key is None and not is_loopback(host):
        raise RequestError(
            f"Other machines could reach {host}, so it needs an API key; set {API_KEY_VARIABLE} "
            "or pass --api-key-file."
        )
    _allow_connections()
    # The port is taken first, since loading a model may take minutes. uvicorn raises a signal
    # again once it has drained.
    with _bind(host, port) as listener, suppress(KeyboardInterrupt):
        port = listener.getsockname()[1]
        if config.batch_folder is None:
            folder = platformdirs.user_data_path("tokenmill") / "batches" / str(port)
            config = replace(config, batch_folder=str(folder))
        app = create_app(config, api_key)
        for model in app.state.service.models.all:
            precision = model.arithmetic.precision
            _log.info("Serving %s for %s, at %s.", model.name, model.task_name, precision)
        settings = uvicorn.Config(
            app,
            loop="uvloop",
            http=_BoundedHeaders,
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,  # it would quote paths and query strings
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        gc.freeze()  # what is loaded stays, so collections need not visit it
        shown_host = f"[{host}]" if ":" in host else host
        _log.info("Listening on http://%s:%d", shown_host, port)
        uvicorn.Server(settings).run([listener])
    _log.info("Stopped.")


def _allow_connections() -> None:
    """Under the usual limit of 1,024 open files, a full queue would drop clients with no 429."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise RequestError(
            f"Cannot listen on {host} port {port} ({cause}); choose another --host or --port."
        ) from None
