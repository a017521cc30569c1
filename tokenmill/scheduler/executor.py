"""Decide where work runs: in this process, on a private Ray, or on the user's cluster."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from tokenmill.io.source.inputs import InputFile
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.ray_private import caller_has_ray, ray_session
from tokenmill.scheduler.retries import Work, ends_the_job, perform
from tokenmill.system import machine
from tokenmill.workers.worker import Worker

T = TypeVar("T")
_SECONDS_THAT_REPAY_RAY = 60
_WORKERS_ON_A_MACHINE, _INPUTS_CHECKED = 16, 64


class Crew(ExitStack):
    """Ray starts when work first needs it, and stops when this context ends."""

    def __init__(
        self, local: Worker, options: Options, files: Sequence[InputFile], progress: Progress
    ) -> None:
        super().__init__()
        self.local, self._options, self._files, self._progress = local, options, files, progress
        self._dispatcher: Dispatcher | None = None

    @property
    def workers(self) -> int:
        return self._dispatcher.most_workers if self._dispatcher else 0

    def seconds_since(self, began: float) -> float:
        """Not counting any wait for the first worker."""
        return time.monotonic() - max(
            began, self._dispatcher.first_ready if self._dispatcher else 0
        )

    def wants_ray(self, core_seconds: float, kept_output: bool) -> bool:
        options = self._options
        if options.workers is not None:
            return options.workers > 0
        # Without an output, the job's state is in a temporary folder that other nodes cannot see.
        asked = options.address or (options.cluster_address() and kept_output)
        return bool(
            asked or self._dispatcher or core_seconds / machine.cpus() > _SECONDS_THAT_REPAY_RAY
        )

    def run(self, works: Iterator[Work[T]], count: int, on_ray: bool) -> Iterator[T]:
        if on_ray and count:
            self._dispatcher = self._dispatcher or self._start_ray()
            return self._dispatcher.run(works, count)
        return map(self.run_here, works)

    def run_here(self, work: Work[T]) -> T:
        outcome: Any = None
        try:
            while not ends_the_job(outcome):
                call = work.throw(outcome) if isinstance(outcome, Exception) else work.send(outcome)
                outcome = perform(self.local, call)
        except StopIteration as finished:
            return finished.value
        raise outcome

    def _start_ray(self) -> Dispatcher:
        options, job, store, cpus = self._options, self.local.job, self.local.store, machine.cpus()
        workers, threads, address = options.workers, options.threads or 1, options.cluster_address()
        if not address and not caller_has_ray():
            model_bytes = sum(model.size for model in job.models)
            room = min(
                _WORKERS_ON_A_MACHINE,
                max(1, (machine.memory() - model_bytes) // (2 * machine.WORKER_BYTES)),
            )
            threads = options.threads or (
                max(1, cpus // workers) if workers else math.ceil(cpus / room)
            )
            workers = workers or max(1, cpus // threads)
            machine.check_fit(model_bytes, workers)
        self.enter_context(ray_session(address, (workers or 1) * threads))
        from tokenmill.scheduler.ray_actors import RayCluster, Setup

        # A folder of the same name on a node's own disk must not pass for the shared one.
        marker = store.staging / f"shared-{secrets.token_hex(8)}"
        marker.write(b"")
        by_folder = {
            file.location.parent.name: file.location for file in self._files if file.location
        }
        visible = (*list(by_folder.values())[:_INPUTS_CHECKED], marker)
        dispatcher = Dispatcher(
            RayCluster(Setup(job, store, threads, visible), workers), self._progress.note
        )
        self.callback(dispatcher.close)
        return dispatcher
