"""Why a request is refused, and how each kind of client expects to be told."""

import traceback
from collections.abc import Callable
from typing import Any

from tokenmill.errors import RequestError, TokenmillError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TEI_TYPES = {400: "Empty", 429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


class HttpError(Exception):
    """Its message is one sentence for the client. It may quote the request, so is never logged."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param  # the field that is at fault
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        if self.status == 429:
            return {"Retry-After": "1"}
        return {}


def as_http_error(error: HttpError | RequestError) -> HttpError:
    return error if isinstance(error, HttpError) else HttpError(422, str(error))


def describe_failure(error: BaseException) -> str:
    """For the log. Another library's message may quote a user's text, so it is left out."""
    cause = str(error) if isinstance(error, TokenmillError) else type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{cause}\n{frames.rstrip()}"


ErrorFormat = Callable[[HttpError], dict[str, Any]]


def openai_error(error: HttpError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    if error.status >= 500:
        kind = "server_error"
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def cohere_error(error: HttpError) -> dict[str, Any]:
    """Jina's clients read `detail`."""
    return {"message": error.message, "detail": error.message}


def tei_error(error: HttpError) -> dict[str, Any]:
    return {"error": error.message, "error_type": _TEI_TYPES.get(error.status, "Validation")}
