"""Units of work, as generators: they yield calls for a worker, and are told what became of each."""

import errno
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tokenmill.errors import JobError, TokenmillError
from tokenmill.io.store import Receipt
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Target, Worker

T = TypeVar("T")
_ATTEMPTS = 5  # at one call, or at one shard between searches for a deadly row
_DEATHS_TO_CONVICT, _MOST_DEADLY_ROWS = 3, 16
_HOPELESS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    seconds: float  # nominal


class LostCallError(Exception):
    """A call killed or hung its worker, or raised something unexpected."""


class StorageError(Exception):
    """Reading or writing failed in a way that may pass, and that no row is to blame for."""


Work = Generator[Call, Any, T]


def perform(worker: Worker, method: str, arguments: tuple[Any, ...]) -> Any:
    """Run a call. Its failure is returned, as an exception that any process can unpickle."""
    try:
        return getattr(worker, method)(*arguments)
    except TokenmillError as error:
        return error
    except OSError as error:
        return stopped_by(error) if error.errno in _HOPELESS else StorageError(str(error))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Rust's panics are no Exceptions
        return LostCallError(f"{type(error).__name__}: {error}"[:300])


def stopped_by(error: Exception) -> JobError:
    reason = getattr(error, "strerror", None) or str(error).rstrip(". \n")
    return JobError(
        f"Reading or writing failed ({reason}); mend that, then run the same command to resume."
    )


def _attempt(call: Call, tries: int) -> Work[Any]:
    """The result, or the last LostCallError if the call is lost that many times in a row."""
    failures = 0
    while True:
        try:
            return (yield call)
        except LostCallError as error:
            if not (tries := tries - 1):
                return error
        except StorageError as error:
            if (failures := failures + 1) == _ATTEMPTS:
                raise stopped_by(error) from None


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
