"""Run a server for a test: in a thread of this process, or as the command."""

import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn
from support import COMMAND

from tokenmill.server.app import create_app
from tokenmill.server.config import ServerConfig


@contextmanager
def serving(*models, api_key=None, **config):
    """An httpx client, with the server's `url` and its `service`."""
    app = create_app(ServerConfig(list(map(str, models)), **config), api_key)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=120) as client:
                client.url = url
                client.service = app.state.service
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_command(*arguments, log, env=()):
    """The process of `tokenmill serve`, with its `url`. It writes to the file `log`."""
    with log.open("w") as file:
        command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stderr=file, env=os.environ | dict(env))
    try:
        wait_until(lambda: "Listening on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        process.url = re.search(r"Listening on (\S+)", log.read_text())[1]
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
