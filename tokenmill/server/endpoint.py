"""How a route is declared. The app and the OpenAPI page are both made from these declarations."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
from starlette.requests import Request

from tokenmill.server.errors import ErrorFormat, openai_error
from tokenmill.server.models import ServedModel, ServedModels
from tokenmill.server.service import Service, cost_of_row, estimate_tokens, rows_with_seconds
from tokenmill.server.workload import Workload

Parser = Callable[[Any, ServedModels], Workload]  # from a decoded body
_QUICKLY_PARSED_BYTES = 32 << 10


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's JSON. A field that is not known is refused, since it might change the result."""


@dataclass
class Call:
    """One request, as its handler gets it."""

    service: Service
    request: Request
    body: Any = None  # decoded, if the endpoint declares one
    body_bytes: int = 0
    # For the log and the metrics.
    model: str | None = None
    tokens: int = 0

    def count(self, model: ServedModel, tokens: int) -> None:
        self.model = model.name
        self.tokens = tokens


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str  # as Starlette writes it, such as /v1/files/{file_id}
    summary: str
    # It returns what msgspec encodes, or a Response, and may raise HttpError or RequestError.
    handler: Callable[[Call], Awaitable[Any]]
    # The type of a JSON body, under the server's limit. Without one, the handler sets its own.
    body: Any = None
    reply: Any = None  # the type of a JSON reply, for the OpenAPI page
    errors: ErrorFormat = openai_error
    is_public: bool = False  # whether it needs no API key
    is_probe: bool = False  # whether it is polled, and so is logged only when it fails
    stops_when_left: bool = False  # whether the handler is cancelled when its client leaves
    parse: Parser | None = None  # of an endpoint that only computes rows


def computing_endpoint(
    path: str, summary: str, parse: Parser, body: Any, reply: Any, errors: ErrorFormat
) -> Endpoint:
    """An endpoint that puts its request's rows through the queue."""

    async def handler(call: Call) -> Any:
        service = call.service
        if call.body_bytes <= _QUICKLY_PARSED_BYTES:
            workload = parse(call.body, service.models)
        else:  # parsing may tokenize, which must not hold up the event loop
            workload = await asyncio.to_thread(parse, call.body, service.models)
        task = workload.task
        longest = task.settings.sizing.most_tokens
        tokens = []
        for value, second_value in rows_with_seconds(workload.rows):
            whole = estimate_tokens(value) + estimate_tokens(second_value)
            tokens.append(cost_of_row(whole, longest))
        service.queue.admit(sum(tokens))
        results = await service.compute(task, workload.rows, tokens)
        answer = workload.reply(results)
        call.count(workload.model, total_tokens(results))
        return answer

    return Endpoint(
        "POST", path, summary, handler, body, reply, errors, stops_when_left=True, parse=parse
    )


def total_tokens(results: pa.Table) -> int:
    return sum(results["n_tokens"].to_pylist())
