"""The errors that tokenmill raises. Each message is one sentence: the cause, then the mend."""

from typing import Self

NULL = "the value is null"  # the one row error that --max-errors does not count
NOT_FINITE = "the model's result is not finite"


class TokenmillError(Exception):
    """Base class of the errors that are reported without a traceback."""

    exit_status = 1
    quoted = ""  # the part of the message that may hold a row's text, which no log may keep

    def quoting(self, text: str) -> Self:
        self.quoted = text
        return self


class RequestError(TokenmillError, ValueError):
    """The request is wrong: an option, an input or the model file."""

    exit_status = 2


class MismatchError(RequestError):
    """The output holds a job that this one cannot go on with."""


class JobError(TokenmillError, RuntimeError):
    """A job started and could not finish. What it committed stays, and it can be resumed."""


class TakenOverError(JobError):
    """Another driver has begun to write to the same output."""


class StorageError(JobError):
    """Storage went on failing for as long as it was retried."""


class RowError(ValueError):
    """One row cannot be computed. It gets an `_error`, and the job goes on."""
