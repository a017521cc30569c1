"""Run one share of an array. The share that finds that all have ended finishes the output."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.errors import TakenOverError
from tokenmill.events import EventLogger
from tokenmill.io.output import lock
from tokenmill.scheduler import failures
from tokenmill.scheduler.attempt import Attempt, Outcome
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.heartbeat import WAITING
from tokenmill.scheduler.inventory import Inventory
from tokenmill.scheduler.shares import Marks, is_chosen_to_finish

logger = EventLogger(__name__)

_TAKEOVERS_ALLOWED = 3
_SECONDS_LEFT_TO_ONE_SHARE = 600  # nominal, on one core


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
    count = array[1]
    marks = Marks(store, array)
    with lock.locked_with_other_shares(store.folder):
        summary, driver = _compute_share(replace(attempt, array=array))
        if summary:
            return summary
        assert driver
        marks.end(driver.plan.manifest)
    if _is_last(driver, marks, count):
        summary = _finish(replace(attempt, own_share=driver), marks, count)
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


def _is_last(driver: Driver, marks: Marks, count: int) -> bool:
    """Shares that ended before the inputs changed count only if little is left to do."""
    manifest = driver.plan.manifest
    if marks.count() < count:
        return False
    if marks.count(manifest) == count:
        return True
    inventory = Inventory.of(driver.store, manifest.identity, verify=False)
    seconds_left = driver.plan.seconds_left(driver.job, inventory.sizes_done())
    seconds_of_share = driver.plan.seconds_left(driver.job, {}) / count
    return seconds_left <= max(seconds_of_share, _SECONDS_LEFT_TO_ONE_SHARE)


def _finish(attempt: Attempt, marks: Marks, count: int) -> dict[str, Any] | None:
    """As a plain run, which also computes whatever a share has left. None if another does it."""
    store = attempt.store
    attempt.progress.begin("Waiting for shares that run a second time")
    with lock.locked_when_free(store.folder):
        ended = marks.count()
        if not ended:
            return store.read_summary()
        if ended == count and is_chosen_to_finish(store):
            with suppress(TakenOverError):
                return attempt.run().summary
        return None


def _waiting(attempt: Attempt, driver: Driver, array: tuple[int, int]) -> dict[str, Any]:
    index, count = array
    summary = ShareSummary(
        state=WAITING,
        share=index,
        shares=count,
        shares_ended=Marks(attempt.store, array).count(driver.plan.manifest),
        rows=driver.tally.counts["rows"],
        rows_computed=driver.rows_computed,
        tokens=driver.tally.counts["tokens"],
        seconds=time.monotonic() - attempt.started,
        output=attempt.store.output.name,
    )
    return msgspec.structs.asdict(summary)
