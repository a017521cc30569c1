"""Read a batch's file a line at a time, and parse each request as the server would."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tokenmill.errors import RequestError
from tokenmill.server.batches.objects import BatchError
from tokenmill.server.bodies import decode
from tokenmill.server.errors import HttpError, as_http_error
from tokenmill.server.models import ServedModels
from tokenmill.server.routes.table import ENDPOINTS
from tokenmill.server.workload import Workload

BATCH_ENDPOINTS = {endpoint.path: endpoint for endpoint in ENDPOINTS if endpoint.parse}
MOST_REQUESTS = 100_000
_MOST_ERRORS = 100  # that are listed


class InvalidBatchError(Exception):
    """The whole batch fails, before anything is computed."""

    def __init__(self, *errors: BatchError) -> None:
        self.errors = list(errors)


def invalid(code: str, problem: str, line: int, param: str | None = None) -> InvalidBatchError:
    return InvalidBatchError(BatchError(code, f"Line {line} {problem}.", param, line))


class _Envelope(Struct):
    custom_id: Annotated[str, Meta(max_length=512)]
    body: Any
    method: str = "POST"
    url: str | None = None


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str
    request: Workload | HttpError  # the latter if the server would refuse it


class InputFile:
    def __init__(self, path: Path, endpoint: str, models: ServedModels) -> None:
        self.endpoint = BATCH_ENDPOINTS[endpoint]
        self._path = path
        self._models = models

    def validate(self) -> int:
        """The count of requests. Each must have an id of its own, under which it can be refused."""
        first_lines: dict[str, int] = {}  # by custom_id
        errors = []
        for number, text in self._texts():
            try:
                custom_id = self._envelope(number, text).custom_id
                first = first_lines.setdefault(custom_id, number)
                if first != number:
                    problem = f"has the custom_id of line {first}; give each its own"
                    raise invalid("duplicate_custom_id", problem, number, "custom_id")
            except InvalidBatchError as error:
                errors += error.errors
            if len(errors) == _MOST_ERRORS:
                break
            if len(first_lines) > MOST_REQUESTS:
                problem = f"is past the limit of {MOST_REQUESTS:,} requests; split the file"
                raise invalid("too_many_requests", problem, number)
        if errors:
            raise InvalidBatchError(*errors)
        if not first_lines:
            raise InvalidBatchError(BatchError("empty_file", "The file holds no request."))
        return len(first_lines)

    def lines(self) -> Iterator[Line]:
        for number, text in self._texts():
            envelope = self._envelope(number, text)
            yield Line(number, envelope.custom_id, self._parse(envelope.body))

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number as an editor shows it."""
        # Bytes that are not UTF-8 pass through, and spoil only their own line.
        with self._path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number in count(1):
                text = self._read_line(file, number)
                if not text:
                    return
                text = text.removeprefix("\ufeff").strip()  # files that were joined have several
                if text:
                    yield number, text

    def _read_line(self, file: IO[str], number: int) -> str:
        most = self._models.config.max_body_bytes
        text = file.readline(most + 1)
        if len(text) > most:
            problem = f"is over {most >> 20} MiB; write one request on each line, or split it"
            raise invalid("line_too_long", problem, number)
        return text

    def _envelope(self, number: int, text: str) -> _Envelope:
        # Unlike the server's decoder, this takes NaN and half an emoji. So the custom_id is read,
        # and only that request is refused.
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            place = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            problem = f"is not valid JSON{place}; write one request on each line, in plain UTF-8"
            raise invalid("invalid_json_line", problem, number) from None
        try:
            envelope = msgspec.convert(values, _Envelope)
            envelope.custom_id.encode()  # as its reply must be
        except (msgspec.ValidationError, UnicodeError) as error:
            problem = f"must be one object, with a text custom_id and a body ({error})"
            raise invalid("invalid_request", problem, number) from None
        path = self.endpoint.path
        if envelope.method.upper() != "POST":
            raise invalid("invalid_method", "must have the method POST", number, "method")
        if envelope.url not in (None, path):
            problem = f"must have the batch's endpoint, {path}, as its url"
            raise invalid("mismatched_endpoint", problem, number, "url")
        return envelope

    def _parse(self, body: Any) -> Workload | HttpError:
        assert self.endpoint.parse
        try:
            decoded = decode(json.dumps(body).encode(), self.endpoint.body)
            workload = self.endpoint.parse(decoded, self._models)
            _ = workload.task  # making it checks the request's options
        except (HttpError, RequestError) as error:
            return as_http_error(error)
        return workload
