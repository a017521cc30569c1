"""Run one share of an array. The share that finds that all have ended finishes the output."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.errors import TakenOverError
from tokenmill.events import EventLogger
from tokenmill.io.output import lock
from tokenmill.scheduler import failures, shares
from tokenmill.scheduler.attempt import Attempt, Outcome
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.heartbeat import WAITING

logger = EventLogger(__name__)

_TAKEOVERS_ALLOWED = 3


class ShareSummary(msgspec.Struct):
    state: str
    share: int
    shares: int
    shares_ended: int
    rows: int
    rows_computed: int
    tokens: int
    seconds: float
    output: str


def run_share(attempt: Attempt, array: tuple[int, int]) -> dict[str, Any]:
    store = attempt.store
    index, count = array
    with lock.locked_with_other_shares(store.folder):
        summary, driver = _compute_share(replace(attempt, array=array))
        if summary:
            return summary
        assert driver
        shares.mark_ended(store, index, count)
    if shares.count_ended(store, count) == count:
        summary = _finish(replace(attempt, own_share=driver), count)
        if summary:
            return summary
    if driver.tally.bad_files:
        raise failures.bad_files(driver.tally.bad_files)
    assert attempt.watch
    attempt.watch.final_state = WAITING
    return _waiting(attempt, driver, array)


def _compute_share(attempt: Attempt) -> Outcome:
    """Shares that start together on unlike CPUs may begin unlike jobs. One of those stands."""
    for _ in range(_TAKEOVERS_ALLOWED):
        try:
            return attempt.run()
        except TakenOverError:
            logger.info("Another process has taken over; going on from its plan")
    return attempt.run()


def _finish(attempt: Attempt, count: int) -> dict[str, Any] | None:
    """As a plain run, which also computes whatever a share has left. None if another does it."""
    store = attempt.store
    attempt.progress.begin("Waiting for shares that run a second time")
    with lock.locked_when_free(store.folder):
        ended = shares.count_ended(store, count)
        if not ended:
            return store.read_summary()
        if ended == count and shares.is_chosen_to_finish(store):
            with suppress(TakenOverError):
                return attempt.run().summary
        return None


def _waiting(attempt: Attempt, driver: Driver, array: tuple[int, int]) -> dict[str, Any]:
    index, count = array
    summary = ShareSummary(
        state=WAITING,
        share=index,
        shares=count,
        shares_ended=shares.count_ended(attempt.store, count),
        rows=driver.tally.counts["rows"],
        rows_computed=driver.rows_computed,
        tokens=driver.tally.counts["tokens"],
        seconds=time.monotonic() - attempt.started,
        output=attempt.store.output.name,
    )
    return msgspec.structs.asdict(summary)
