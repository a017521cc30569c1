"""Read request bodies and send replies, with a bound on all the bytes that they hold together."""

import asyncio
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Send

from tokenmill.server.errors import HttpError

Schema = TypeVar("Schema")

_SMALL_BYTES = 16 << 10  # a body that is always let in, so that large ones cannot shut queries out
_REPLY_PIECE_BYTES = 256 << 10
_SILENCE_SECONDS = 60  # after which a client that neither sends nor reads is given up


class HeldBytes:
    """The bodies and replies that are in memory, across all requests."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.total = 0


class Holding:
    """One request's share of the held bytes, until it is released."""

    def __init__(self, held: HeldBytes) -> None:
        self._held = held
        self._own = 0

    def add(self, count: int) -> None:
        self._own += count
        self._held.total += count

    def release(self) -> None:
        self.add(-self._own)

    async def read(self, request: Request, most_bytes: int) -> bytes:
        """Only bytes that have arrived count, so that announcing a large body reserves nothing."""
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise _too_large(most_bytes)
        pieces = []
        while True:
            message = await _next_message(request)
            pieces.append(message.get("body", b""))
            self.add(len(pieces[-1]))
            if self._own > most_bytes:
                raise _too_large(most_bytes)
            if self._own > _SMALL_BYTES and self._held.total > self._held.most:
                raise HttpError(429, "The server holds too many large requests; try again shortly.")
            if not message.get("more_body"):
                return b"".join(pieces)

    async def send(self, response: Response, send: Send) -> None:
        """In pieces, each of which waits until the client has read the one before."""
        body = response.body
        self.add(len(body))
        status = response.status_code
        await send(
            {"type": "http.response.start", "status": status, "headers": response.raw_headers}
        )
        if len(body) <= _REPLY_PIECE_BYTES:
            await send({"type": "http.response.body", "body": body})
            return
        for start in range(0, len(body), _REPLY_PIECE_BYTES):
            end = start + _REPLY_PIECE_BYTES
            more = end < len(body)
            async with asyncio.timeout(_SILENCE_SECONDS):
                await send(
                    {"type": "http.response.body", "body": body[start:end], "more_body": more}
                )


async def _next_message(request: Request) -> Message:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            message = await request.receive()
    except TimeoutError:
        raise HttpError(408, "The body stopped arriving; send the request again.") from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message


def _too_large(most_bytes: int) -> HttpError:
    return HttpError(413, f"The body is over {most_bytes:,} bytes; send fewer inputs at a time.")


def decode(body: bytes, schema: type[Schema]) -> Schema:
    try:
        return msgspec.json.decode(body, type=schema)
    except msgspec.ValidationError as error:
        raise HttpError(422, f"{str(error)[:300]}; see /docs for the fields.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"The body is not valid JSON in UTF-8 ({error}).") from None


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")
