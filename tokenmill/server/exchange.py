"""A request's course: check it, read it, call its handler, reply, and record how it ended."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.core.backends.cuda.devices import is_gpu_fault
from tokenmill.errors import RequestError
from tokenmill.server.bodies import Holding, decode, json_response
from tokenmill.server.endpoint import Call, Endpoint
from tokenmill.server.errors import HttpError, as_http_error, describe_failure
from tokenmill.server.guard import check_access, check_json
from tokenmill.server.service import Service

_log = logging.getLogger("tokenmill.server.requests")
_CLIENT_LEFT = 499  # as nginx logs it


class Exchange:
    """The ASGI application of one endpoint."""

    def __init__(self, endpoint: Endpoint, service: Service, api_key: str | None) -> None:
        self._endpoint = endpoint
        self._service = service
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        call = Call(self._service, Request(scope, receive))
        holding = Holding(self._service.held)
        status = _CLIENT_LEFT
        try:
            with suppress(ClientDisconnect, TimeoutError):
                response = await self._respond(call, holding)
                if isinstance(response, FileResponse | StreamingResponse):
                    await response(scope, receive, send)
                else:
                    await holding.send(response, send)
                status = response.status_code
        finally:
            holding.release()
            self._record(call, status, time.perf_counter() - started)

    async def _respond(self, call: Call, holding: Holding) -> Response:
        try:
            answer = await self._answer(call, holding)
            return answer if isinstance(answer, Response) else json_response(answer)
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = self._refusal(error)
            # Its frames refer back to it, and would keep the body until the next collection.
            error.__traceback__ = None
        return json_response(self._endpoint.errors(refusal), refusal.status, refusal.headers)

    def _refusal(self, error: Exception) -> HttpError:
        if isinstance(error, HttpError | RequestError):
            return as_http_error(error)
        if is_gpu_fault(error):
            self._service.is_healthy = False
        _log.error("A request failed: %s", describe_failure(error))
        return HttpError(500, "The server failed on this request; its log says where.")

    async def _answer(self, call: Call, holding: Holding) -> Any:
        endpoint = self._endpoint
        check_access(call.request, self._api_key, endpoint.is_public)
        if endpoint.body is not None:
            check_json(call.request)
            body = await holding.read(call.request, self._service.config.max_body_bytes)
            call.body_bytes = len(body)
            call.body = decode(body, endpoint.body)
            del body  # the wait in the queue may be long
        if endpoint.stops_when_left:
            return await self._handle_while_connected(call)
        return await endpoint.handler(call)

    async def _handle_while_connected(self, call: Call) -> Any:
        handling = asyncio.ensure_future(self._endpoint.handler(call))
        # After the body, the only message that can come is that the client has left.
        leaving = asyncio.ensure_future(call.request.receive())
        leaving.add_done_callback(lambda _: handling.cancel())
        try:
            return await handling
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise
        finally:
            leaving.cancel()

    def _record(self, call: Call, status: int, seconds: float) -> None:
        """The route is its declared path, and never the one that was sent."""
        endpoint = self._endpoint
        metrics = self._service.metrics
        metrics.requests.labels(endpoint.path, status).inc()
        if status == 200:
            metrics.seconds.labels(endpoint.path).observe(seconds)
            if endpoint.is_probe:
                return
        line = f"{endpoint.method} {endpoint.path} {status} {1000 * seconds:.1f} ms"
        if call.model:
            metrics.tokens.labels(call.model).inc(call.tokens)
            line += f" model={call.model} tokens={call.tokens}"
        _log.info(line)
