"""Keep a running job's log and heartbeat in its output."""

import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tokenmill import events
from tokenmill.errors import RequestError, TokenmillError
from tokenmill.io.location import Location
from tokenmill.io.output.log import RunLog, without_credentials
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.retry import patience_seconds, reason_of
from tokenmill.io.stored_json import to_json
from tokenmill.progress import Progress
from tokenmill.scheduler import heartbeat
from tokenmill.scheduler.heartbeat import Committed, Heartbeat
from tokenmill.scheduler.inventory import Tally
from tokenmill.version import __version__

logger = logging.getLogger(__name__)  # for what the job's own log cannot hold

_TICK_SECONDS = 1.0  # so most refusals come before anything is written
_SHARES_AT_FULL_RATE = 100  # more beat less often, so that the load on storage stops growing
_BAD_FILES_NAMED = 1000


class _Followed(NamedTuple):
    plan: str
    tally: Tally
    is_share: bool

    def committed(self) -> Committed:
        tally = self.tally
        bad_files = list(tally.bad_files)[:_BAD_FILES_NAMED]
        return Committed(
            self.plan, self.is_share, dict(tally.counts), tally.shards, tally.size, bad_files
        )


class Watch:
    """Only its own thread writes, so storage that is slow or failing never holds the job up."""

    def __init__(self, folder: Location, progress: Progress, array: tuple[int, int] | None) -> None:
        self.journal = events.Journal()
        self.final_state = heartbeat.DONE  # if no error ends the run
        self._folder = folder
        self._progress = progress
        self._share = array[0] if array else None
        self._shares = array[1] if array else None
        self._started = time.time()
        self._log = RunLog(folder, self._started, self._share)
        self._interval = patience_seconds() / 12
        self._interval *= max(1, (self._shares or 1) / _SHARES_AT_FULL_RATE)
        self._state = heartbeat.RUNNING
        self._error: str | None = None
        self._is_refused = False
        self._followed: _Followed | None = None
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._write_until_ended, daemon=True)

    def start(self) -> None:
        process = f"process {os.getpid()} on {socket.gethostname()}"
        if self._shares:
            process = f"share {self._share} of {self._shares}, {process}"
        self.journal.add(f"Started tokenmill {__version__} as {process}")
        self._thread.start()

    def follow(self, manifest: Manifest, tally: Tally, is_share: bool) -> None:
        """From here on the request counts as accepted, and beats say what the tally holds."""
        self._followed = _Followed(heartbeat.plan_of(manifest), tally, is_share)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self._state = self.final_state
            if self._state == heartbeat.WAITING:
                self.journal.add("This share is done; the last to end finishes the output")
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            self.journal.add("Interrupted by Ctrl-C or a signal")
            self._state = heartbeat.INTERRUPTED
        else:
            self._error = _why(error)
            self.journal.add(f"Failed: {self._error}")
            self._state = heartbeat.FAILED
            self._is_refused = isinstance(error, RequestError) and not self._followed
        self._has_ended.set()
        self._thread.join(max(_TICK_SECONDS, patience_seconds() / 6))

    def _write_until_ended(self) -> None:
        next_beat = 0.0
        while not self._has_ended.wait(min(_TICK_SECONDS, self._interval)):
            if time.monotonic() >= next_beat:
                age = time.time() - self._started  # a young run changes quickly
                next_beat = time.monotonic() + min(self._interval, age / 2)
                self._write_events()
                self._beat()
            elif self._folder.is_local:
                self._write_events()
        if self._is_refused:
            with _never_failing():
                self._log.remove()
        else:
            self._write_events()
            self._beat()

    def _write_events(self) -> None:
        with _never_failing():
            self._log.add_events(self.journal.take_events())

    def _beat(self) -> None:
        with _never_failing():
            self._log.write_heartbeat(to_json(self._heartbeat()))

    def _heartbeat(self) -> Heartbeat:
        figures = self._progress.figures()
        return Heartbeat(
            run=self._log.name,
            state=self._state,
            error=self._error,
            share=self._share,
            shares=self._shares,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=heartbeat.pid_space(),
            started=self._started,
            time=time.time(),
            interval=self._interval,
            stage=figures.stage,
            rows_per_second=figures.rate if figures.unit == "rows" else 0.0,
            tokens_per_second=figures.tokens_per_second,
            seconds_left=figures.seconds_left,
            workers=figures.workers,
            retries=dict(self.journal.retries),
            committed=self._followed.committed() if self._followed else None,
        )


@contextmanager
def watching(
    folder: Location, progress: Progress, array: tuple[int, int] | None = None
) -> Iterator[Watch]:
    """`array` is this process's share, and the count of shares."""
    watch = Watch(folder, progress, array)
    watch.start()
    try:
        with events.recording(watch.journal):
            yield watch
    except BaseException as error:
        watch.end(error)
        raise
    watch.end(None)


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the next beat tries again
        logger.info("Cannot write the job's log: %s", without_credentials(reason_of(error)))


def _why(error: BaseException) -> str:
    """An unforeseen error's message may hold anything, so only its kind and place are given."""
    if isinstance(error, TokenmillError):
        message = str(error).replace(error.quoted, "...") if error.quoted else str(error)
        return without_credentials(message).removesuffix(" ...")
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"An unexpected {type(error).__name__} at {place.filename}:{place.lineno}; the job's "
        "stderr has the traceback."
    )
