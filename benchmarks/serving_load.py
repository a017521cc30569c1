"""A load generator that takes little CPU: it encodes requests beforehand, and parses no reply."""

import asyncio
import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def encode_request(texts: list[str]) -> bytes:
    body = json.dumps({"model": "m", "input": texts, "encoding_format": "base64"}).encode()
    head = (
        "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


@dataclass
class Load:
    statuses: Counter[int] = field(default_factory=Counter)  # 0 is a request without a reply
    latencies: dict[int, list[float]] = field(default_factory=dict)  # seconds, by status
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of the generator


class Connection:
    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def post(self, request: bytes, load: Load) -> None:
        started = time.perf_counter()
        try:
            status = await self._exchange(request)
        except (OSError, asyncio.IncompleteReadError):
            status = 0
            self.close()
        load.statuses[status] += 1
        load.latencies.setdefault(status, []).append(time.perf_counter() - started)

    async def _exchange(self, request: bytes) -> int:
        if self._streams is None:
            self._streams = await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._streams
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(_LENGTH.search(head)[1]))
        if b"connection: close" in head.lower():
            self.close()
        return int(head.split()[1])

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def closed_loop(port: int, requests: list[bytes], clients: int, pause: float = 0.0) -> Load:
    """Each client sends the next request when its last is answered, until none is left."""
    load = Load()
    waiting = iter(requests)

    async def client() -> None:
        connection = Connection(port)
        for request in waiting:
            await connection.post(request, load)
            if pause:
                await asyncio.sleep(pause)
        connection.close()

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    return _timed(run(), load)


def open_loop(port: int, requests: list[bytes], rate: float, seconds: float) -> Load:
    """Send `rate` requests a second, whatever is answered, and then wait for every reply."""
    load = Load()
    idle: list[Connection] = []

    async def post(request: bytes) -> None:
        connection = idle.pop() if idle else Connection(port)
        await connection.post(request, load)
        idle.append(connection)

    async def run() -> None:
        started = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for index in range(int(rate * seconds)):
                early = started + index / rate - time.perf_counter()
                await asyncio.sleep(max(early, 0))
                group.create_task(post(requests[index % len(requests)]))
        for connection in idle:
            connection.close()

    return _timed(run(), load)


def _timed(work, load: Load) -> Load:
    started = time.perf_counter()
    cpu_before = time.thread_time()
    uvloop.run(work)
    load.seconds = time.perf_counter() - started
    load.cpu_seconds = time.thread_time() - cpu_before
    return load
