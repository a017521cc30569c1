"""A thread of the server that has the unfinished batches computed, one at a time, oldest first.

A child process does all of a batch's work, so it shares neither the server's interpreter nor its
priority. Both hold the batch's lock, which keeps other servers off it until both have gone.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from typing import IO

from tokenmill.io.retry import patience_seconds
from tokenmill.server.batches.folder import try_lock
from tokenmill.server.batches.objects import BatchError
from tokenmill.server.batches.store import Store
from tokenmill.server.config import ServerConfig

_log = logging.getLogger("tokenmill.server.batches")

_ATTEMPTS = 3
GAVE_UP = BatchError(
    "batch_stopped",
    f"Computing stopped {_ATTEMPTS} times, and the server's log says why; mend that, then send "
    "the unanswered requests again.",
)
_LOOK_SECONDS = 1.0  # between looks for other servers' batches
_WATCH_SECONDS = 0.1  # between looks at a child
_SWEEP_SECONDS = 60.0


class _ServerStoppingError(Exception):
    pass


class Supervisor:
    def __init__(self, store: Store, config: ServerConfig) -> None:
        self.store = store
        self._config = config
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="tokenmill-batches", daemon=True)
        self._next_sweep = 0.0

    def start(self) -> None:
        _log.info("Batches are kept in %s.", self.store.folder.path)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """The running batch stops at once, ready to resume."""
        self._stopping.set()
        self._woken.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                self._sweep_if_due()
                self._run_next()
            except _ServerStoppingError:
                return
            except Exception as error:  # a full disk, say, which may be mended
                _log.error("Batches cannot go on: %s", error)
                self._stopping.wait(_pause_seconds())
            self._woken.wait(_LOOK_SECONDS)

    def _sweep_if_due(self) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self.store.sweep()

    def _run_next(self) -> None:
        for batch_id in self.store.unfinished_ids():
            lock = try_lock(self.store.work(batch_id).lock)
            if lock is None:
                continue
            with lock:
                if self.store.has_ended(batch_id):
                    continue
                _log.info("Running %s.", batch_id)
                self._run(batch_id, lock)
            _log.info("Ended %s: %s.", batch_id, self.store.get(batch_id).status)
            self.store.sweep()
            self.wake()  # for the next one
            return

    def _run(self, batch_id: str, lock: IO[bytes]) -> None:
        for attempt in range(_ATTEMPTS):
            self._wait(attempt * _pause_seconds())
            self._run_child(batch_id, lock, "compute")
            if self.store.has_ended(batch_id):
                return
            if self.store.work(batch_id).cancelling_at():
                break
        self._run_child(batch_id, lock, "give-up")
        if not self.store.has_ended(batch_id):
            batch = self.store.get(batch_id)
            batch.request_counts.completed = 0
            batch.fail([GAVE_UP])
            self.store.save(batch)

    def _run_child(self, batch_id: str, lock: IO[bytes], action: str) -> None:
        """Until it exits or, if it computes, until the batch is cancelled."""
        work = self.store.work(batch_id)
        arguments = [
            action,
            batch_id,
            str(self.store.folder.path),
            str(self._config.batch_quota_gb),
            self._config.address or "",
        ]
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenmill.server.batches.child", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the very same code
            stdin=subprocess.PIPE,  # it exits when this closes, even by kill -9
            stdout=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            process_group=0,  # so that Ctrl-C reaches only the server
        )
        with child:
            try:
                while child.poll() is None:
                    if action == "compute" and work.cancelling_at():
                        return
                    self._sweep_if_due()
                    self._wait(_WATCH_SECONDS)
            finally:
                child.kill()
        if child.returncode < 0:
            _log.error("The process of %s was ended by signal %d.", batch_id, -child.returncode)

    def _wait(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise _ServerStoppingError


def _pause_seconds() -> float:
    return patience_seconds() / 6
