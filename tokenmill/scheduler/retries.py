"""Units of work, as generators: they yield calls for a worker, and are told what became of each."""

import time
import traceback
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tokenmill.errors import JobError, StorageError, TokenmillError
from tokenmill.io.output.store import Receipt
from tokenmill.io.retry import Backoff, may_pass, reason_of
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Target, Worker

T = TypeVar("T")
_ATTEMPTS = 5  # at one call, or at one shard between searches for a deadly row
_DEATHS_TO_CONVICT, _MOST_DEADLY_ROWS = 3, 16


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    seconds: float  # nominal
    pause: float = 0  # seconds that the worker waits first


class LostCallError(Exception):
    """A call killed or hung its worker, or ran out of memory. A row may be to blame."""


class BugError(Exception):
    """An unexpected exception on another process, as the text of its traceback."""

    @staticmethod
    def of(error: BaseException) -> "BugError":
        trace = "".join(traceback.format_exception(error))
        return BugError(f"A worker raised this:\n{trace.rstrip()}")


Work = Generator[Call, Any, T]


def perform(worker: Worker, call: Call) -> Any:
    """Run a call. A foreseen failure is returned, as an exception that any process can unpickle.

    Any other is a bug, and is raised.
    """
    time.sleep(call.pause)
    try:
        return getattr(worker, call.method)(*call.arguments)
    except TokenmillError as error:
        return error
    except OSError as error:
        stopped = stopped_by(error)
        return StorageError(str(stopped)) if may_pass(error) else stopped
    except MemoryError:
        return LostCallError("it ran out of memory")


def ends_the_job(outcome: Any) -> bool:
    """Whether a call's outcome is an error that no retry can help."""
    return isinstance(outcome, Exception) and not isinstance(outcome, LostCallError | StorageError)


def stopped_by(error: Exception) -> JobError:
    return JobError(
        f"Reading or writing failed ({reason_of(error)}); mend that, then run the same command "
        "to resume."
    )


def _attempt(call: Call, tries: int) -> Work[Any]:
    """The result, or the last LostCallError if the call is lost that many times in a row."""
    backoff = Backoff()
    while True:
        try:
            return (yield call)
        except LostCallError as error:
            tries -= 1
            if not tries:
                return error
        except StorageError:
            pause = backoff.after_failure()
            if pause is None:
                raise
            call = call._replace(pause=pause)


def retried(call: Call) -> Work[Any]:
    result = yield from _attempt(call, _ATTEMPTS)
    if isinstance(result, LostCallError):
        raise JobError(
            f"The step {call.method} failed {_ATTEMPTS} times ({result}); run the same "
            "command to resume."
        )
    return result


def run_share(shard: Shard, row: int, share: int) -> Work[tuple[int, int, str | None]]:
    """The shard, the row, and why the row failed if it did."""
    result = yield from _attempt(
        Call("run_share", (shard, row, share), shard.seconds / shard.shared_rows[row]), _ATTEMPTS
    )
    return shard.index, row, _verdict(result) if isinstance(result, LostCallError) else None


def run_shard(shard: Shard, target: Target) -> Work[Receipt]:
    """Commit a shard. If it keeps killing workers, find the rows that do, and mark them failed."""
    for _ in range(_ATTEMPTS):
        result = yield from _attempt(Call("run", (shard, target), shard.seconds), 2)
        if not isinstance(result, LostCallError):
            return result
        deadly = dict(shard.failed_rows)
        yield from _find_deadly_rows(shard, 0, shard.rows, deadly)
        shard = replace(shard, failed_rows=deadly)
    raise _gave_up(shard, result)


def _find_deadly_rows(shard: Shard, start: int, stop: int, deadly: dict[int, str]) -> Work[None]:
    call = Call("try_rows", (shard, start, stop), shard.seconds)
    result = yield from _attempt(call, _DEATHS_TO_CONVICT if stop - start == 1 else 1)
    if not isinstance(result, LostCallError):
        return
    if stop - start > 1:
        yield from _find_deadly_rows(shard, start, (start + stop) // 2, deadly)
        yield from _find_deadly_rows(shard, (start + stop) // 2, stop, deadly)
        return
    # If a call that computes nothing dies too, the fault is not this row's.
    innocent = yield from _attempt(Call("try_rows", (shard, start, start), shard.seconds), 1)
    if not isinstance(innocent, LostCallError):
        deadly[start] = _verdict(result)
    if len(deadly) > _MOST_DEADLY_ROWS or isinstance(innocent, LostCallError):
        raise _gave_up(shard, result)


def _verdict(error: LostCallError) -> str:
    return f"the row repeatedly stopped its worker ({error})"


def _gave_up(shard: Shard, error: LostCallError) -> JobError:
    return JobError(
        f"Shard {shard.index} keeps failing ({error}); mend that, then run the same "
        "command to resume."
    )
