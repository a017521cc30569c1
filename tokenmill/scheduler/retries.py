"""Works, as generators: they yield calls for a worker, and are told what became of each."""

import time
import traceback
from collections.abc import Generator
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from tokenmill.errors import JobError, StorageError, TokenmillError
from tokenmill.events import OUT_OF_MEMORY, STORAGE, EventLogger, count_retry
from tokenmill.io.output.part_file import Part
from tokenmill.io.retry import Backoff, may_pass, reason_of
from tokenmill.io.source.units import Unit
from tokenmill.io.source.values import BYTES_PER_TOKEN
from tokenmill.job.job import Job
from tokenmill.scheduler.plan import estimated_tokens
from tokenmill.workers.calls import (
    AuditPart,
    Call,
    ComputeSection,
    ComputeShard,
    StageShard,
    TryRows,
)
from tokenmill.workers.reader import PastTheEnd, ShardRef
from tokenmill.workers.worker import Committed, Worker

logger = EventLogger(__name__)

K = TypeVar("K")
T = TypeVar("T")
Work = Generator[Call[Any], Any, T]

_ATTEMPTS = 5  # at one call, or at one shard between searches for a poison row
_LOSSES_BEFORE_SEARCH = 2
_LOSSES_TO_BLAME_A_ROW = 3
_MOST_POISON_ROWS = 16
_NO_MEMORY = "it ran out of memory"
# Slow speeds, in tokens a second.
_READING_SPEED = 1e6
_JOINING_SPEED = 1e5


class LostCallError(Exception):
    """A call killed or hung its worker, or ran out of memory. A row may be to blame."""


class BugError(Exception):
    """An unexpected exception on another process, as the text of its traceback."""

    @staticmethod
    def of(error: BaseException) -> "BugError":
        trace = "".join(traceback.format_exception(error))
        return BugError(f"A worker raised this:\n{trace.rstrip()}")


def perform(worker: Worker, call: Call[T]) -> T | Exception:
    """Run a call. A foreseen failure is returned, as an exception that any process can unpickle.

    Any other is a bug, and is raised.
    """
    time.sleep(call.pause)
    try:
        return call.run(worker)
    except TokenmillError as error:
        return error
    except OSError as error:
        stopped = stopped_by(error)
        return StorageError(str(stopped)) if may_pass(error) else stopped
    except MemoryError:
        return LostCallError(_NO_MEMORY)


def next_call(work: Work[Any], outcome: object) -> Call[Any]:
    """Tell a work what became of its last call. Raises StopIteration if that finishes it."""
    if isinstance(outcome, LostCallError | StorageError):
        return work.throw(outcome)
    if isinstance(outcome, Exception):
        raise outcome  # no retry can help
    return work.send(outcome)


def stopped_by(error: Exception) -> JobError:
    return JobError(
        f"Reading or writing failed ({reason_of(error)}); mend that, then run the same command "
        "to resume."
    )


def keyed(key: K, work: Work[T]) -> Work[tuple[K, T]]:
    """Works finish in any order, so a result must say whose it is."""
    result = yield from work
    return key, result


def retried(call: Call[T]) -> Work[T]:
    result = yield from _attempt(call, _ATTEMPTS)
    if isinstance(result, LostCallError):
        raise JobError(
            f"The step of {call} failed {_ATTEMPTS} times ({result}); run the same "
            "command to resume."
        )
    return result


def seconds_to_reach_end(job: Job, unit: Unit) -> float:
    return estimated_tokens(unit.spans) / (_JOINING_SPEED if job.joined else _READING_SPEED)


def seconds_to_reach(job: Job, shard: ShardRef) -> float:
    """For a worker that has to begin at the start of its unit."""
    unit = shard.stream.unit
    if job.joined:  # all of it is tokenized first
        return seconds_to_reach_end(job, unit)
    most_tokens_before = shard.number * unit.shard_size.bytes / BYTES_PER_TOKEN
    return min(most_tokens_before / _READING_SPEED, seconds_to_reach_end(job, unit))


def audit_part(call: AuditPart) -> Work[Part | None]:
    """Results that cannot be audited are computed again, which finds any poison row."""
    result = yield from _attempt(call, _LOSSES_BEFORE_SEARCH)
    return None if isinstance(result, LostCallError) else result


def run_section(shard: ShardRef, row: int, section: int) -> Work[str | None]:
    """Why the row failed, if it did."""
    nominal_seconds = shard.nominal_seconds / len(shard.split_rows[row])
    call = ComputeSection(shard, row, section, nominal_seconds=nominal_seconds)
    result = yield from _attempt(call, _ATTEMPTS)
    if isinstance(result, LostCallError):
        return _row_error(result)
    return None


def run_shard(call: ComputeShard) -> Work[Committed | ShardRef | PastTheEnd]:
    """If the shard keeps killing workers, find the rows that do, and mark them failed."""
    for _ in range(_ATTEMPTS):
        result = yield from _attempt(call, _LOSSES_BEFORE_SEARCH)
        if not isinstance(result, LostCallError):
            return result
        loss = result
        staging = StageShard(call.shard, seconds_to_reach=call.seconds_to_reach)
        shard = yield from _attempt(staging, _ATTEMPTS)
        if isinstance(shard, LostCallError):
            raise _gave_up(call.shard, loss)
        if isinstance(shard, PastTheEnd):
            return shard
        poison_rows = dict(shard.poison_rows)
        yield from _find_poison_rows(shard, 0, shard.rows or 0, poison_rows)
        shard = replace(shard, poison_rows=poison_rows)
        call = ComputeShard(shard, call.target, nominal_seconds=shard.nominal_seconds)
    raise _gave_up(call.shard, loss)


def _attempt(call: Call[T], tries: int) -> Work[T | LostCallError]:
    """The result, or the last LostCallError if the call is lost that many times in a row."""
    backoff = Backoff()
    while True:
        try:
            return (yield call)
        except LostCallError as error:
            if str(error) == _NO_MEMORY:  # the dispatcher counts the workers that it loses
                count_retry(OUT_OF_MEMORY)
            tries -= 1
            if not tries:
                return error
            logger.info("Retrying %s, since its worker was lost: %s", call, error)
        except StorageError:
            pause = backoff.after_failure()
            if pause is None:
                raise
            logger.info("Retrying %s in %.1f s, since reading or writing failed", call, pause)
            count_retry(STORAGE)
            call = msgspec.structs.replace(call, pause=pause)


def _try_rows(shard: ShardRef, start: int, stop: int, tries: int) -> Work[LostCallError | None]:
    return _attempt(TryRows(shard, start, stop, nominal_seconds=shard.nominal_seconds), tries)


def _find_poison_rows(shard: ShardRef, start: int, stop: int, found: dict[int, str]) -> Work[None]:
    """Bisect those rows, and add to `found` the ones that kill a worker."""
    if stop - start > 1:
        loss = yield from _try_rows(shard, start, stop, tries=1)
        if loss:
            middle = (start + stop) // 2
            yield from _find_poison_rows(shard, start, middle, found)
            yield from _find_poison_rows(shard, middle, stop, found)
        return
    loss = yield from _try_rows(shard, start, stop, tries=_LOSSES_TO_BLAME_A_ROW)
    if not loss:
        return
    # If a call that computes nothing dies too, the fault is not this row's.
    loss_without_rows = yield from _try_rows(shard, start, start, tries=1)
    if loss_without_rows:
        raise _gave_up(shard, loss)
    logger.info("Row %d of %s is a poison row: %s", start, shard, loss)
    found[start] = _row_error(loss)
    if len(found) > _MOST_POISON_ROWS:
        raise _gave_up(shard, loss)


def _row_error(loss: LostCallError) -> str:
    return f"the row repeatedly stopped its worker ({loss})"


def _gave_up(shard: ShardRef, loss: LostCallError) -> JobError:
    return JobError(
        f"The {shard} keeps failing ({loss}); mend that, then run the same command to resume."
    )
