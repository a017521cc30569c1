"""Decide where work runs: in this process, on a private Ray, or on the user's cluster."""

import logging
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

from tokenmill.io.location import Location
from tokenmill.io.source.inputs import InputFile
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.ray_private import caller_has_ray, ray_session
from tokenmill.scheduler.retries import Work, next_call, perform
from tokenmill.system import machine
from tokenmill.workers.worker import Worker

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_THAT_REPAY_RAY = 60
_WORKERS_ON_A_MACHINE = 16
_INPUTS_CHECKED = 64


class Executor(ExitStack):
    """Ray starts when work first needs it, and stops when this context ends."""

    def __init__(
        self, local: Worker, options: Options, files: Sequence[InputFile], progress: Progress
    ) -> None:
        super().__init__()
        self.local = local
        self._options = options
        self._files = files
        self._progress = progress
        self._dispatcher: Dispatcher | None = None

    @property
    def workers(self) -> int:
        return self._dispatcher.most_workers if self._dispatcher else 0

    def seconds_since(self, began: float) -> float:
        """Not counting any wait for the first worker."""
        if self._dispatcher:
            began = max(began, self._dispatcher.first_ready)
        return time.monotonic() - began

    def wants_ray(self, nominal_seconds: float, has_output: bool) -> bool:
        options = self._options
        if options.workers is not None:
            return options.workers > 0
        if options.address or self._dispatcher:
            return True
        # Without an output, the job's state is in a temporary folder that other nodes cannot see.
        if options.cluster_address() and has_output:
            return True
        return nominal_seconds / machine.cpus() > _SECONDS_THAT_REPAY_RAY

    def run(self, works: Iterator[Work[T]], count: int, on_ray: bool) -> Iterator[T]:
        """The results of `count` works, as they finish."""
        if not on_ray or not count:
            return map(self.run_here, works)
        if self._dispatcher is None:
            self._dispatcher = self._start_ray()
        return self._dispatcher.run(works, count)

    def run_here(self, work: Work[T]) -> T:
        outcome = None
        while True:
            try:
                call = next_call(work, outcome)
            except StopIteration as finished:
                return finished.value
            outcome = perform(self.local, call)

    def _start_ray(self) -> Dispatcher:
        address = self._options.cluster_address()
        if address or caller_has_ray():
            logger.info("Using an existing Ray cluster")
            workers = self._options.workers
            threads = self._options.threads or 1
        else:
            workers, threads = self._fit_this_machine()
            logger.info("Starting a private Ray, with %d workers of %d threads", workers, threads)
        self.enter_context(ray_session(address, (workers or 1) * threads))
        from tokenmill.scheduler.ray_actors import RayCluster, Setup

        setup = Setup(self.local.job, self.local.store, threads, self._shared_locations())
        dispatcher = Dispatcher(RayCluster(setup, workers), self._progress.note)
        self.callback(dispatcher.close)
        return dispatcher

    def _fit_this_machine(self) -> tuple[int, int]:
        """A count of workers, and the threads of each."""
        cpus = machine.cpus()
        model_bytes = sum(model.size for model in self.local.job.models)
        workers = self._options.workers
        if self._options.threads:
            threads = self._options.threads
        elif workers:
            threads = max(1, cpus // workers)
        else:
            room = (machine.memory() - model_bytes) // (2 * machine.WORKER_BYTES)
            most_workers = min(_WORKERS_ON_A_MACHINE, max(1, room))
            threads = math.ceil(cpus / most_workers)
        workers = workers or max(1, cpus // threads)
        machine.check_fit(model_bytes, workers)
        return workers, threads

    def _shared_locations(self) -> tuple[Location, ...]:
        """What every node must see: an input from each folder, and a new file in the output."""
        by_folder = {}
        for file in self._files:
            if file.location:
                by_folder[file.location.parent.name] = file.location
        inputs = list(by_folder.values())[:_INPUTS_CHECKED]
        # A folder of the same name on a node's own disk must not pass for the shared one.
        marker = self.local.store.staging / f"shared-{secrets.token_hex(8)}"
        marker.write(b"")
        return (*inputs, marker)
