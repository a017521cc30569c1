"""Decide where work runs: in this process, on a private Ray, or on the user's cluster."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from tokenmill.core.backends.cuda.devices import has_gpu, release_memory
from tokenmill.events import EventLogger, thread_pool
from tokenmill.io.location import Location
from tokenmill.io.source.inputs import InputFile
from tokenmill.options import DEFAULT_DEVICE, Options
from tokenmill.progress import Progress
from tokenmill.scheduler import roles
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.ray_private import caller_has_ray, ray_session
from tokenmill.scheduler.retries import Work, next_call, perform, retried
from tokenmill.scheduler.roles import Role
from tokenmill.system import machine
from tokenmill.workers.calls import ChooseArithmetic
from tokenmill.workers.worker import Worker

logger = EventLogger(__name__)

T = TypeVar("T")
_SECONDS_THAT_REPAY_RAY = 60
_INPUTS_CHECKED = 64
# Choosing an arithmetic compiles kernels, and may calibrate on a core with that many tokens.
_SECONDS_TO_COMPILE = 60
_TOKENS_TO_CALIBRATE = 20_000


def joins_cluster(options: Options) -> bool:
    """Whether a job that needs Ray has one already."""
    return bool(options.cluster_address()) or caller_has_ray()


class Executor(ExitStack):
    """Ray starts when work first needs it, and stops when this context ends."""

    def __init__(
        self, local: Worker, options: Options, files: Sequence[InputFile], progress: Progress
    ) -> None:
        super().__init__()
        self.local = local
        self._options = options
        self._files = files
        self.progress = progress
        self._is_private = not joins_cluster(options)
        self._has_ray = False
        self._dispatcher: Dispatcher | None = None
        self._role: Role | None = None  # of its workers

    @property
    def workers(self) -> int:
        return self._dispatcher.most_workers if self._dispatcher else 0

    @property
    def is_on_own_cores(self) -> bool:
        return self._is_private and not self.local.job.on_gpu

    def seconds_since(self, began: float) -> float:
        """Not counting any wait for the first worker."""
        if self._dispatcher:
            began = max(began, self._dispatcher.first_ready)
        return time.monotonic() - began

    def wants_ray(self, nominal_seconds: float, has_output: bool) -> bool:
        options = self._options
        if options.workers is not None:
            return options.workers > 0
        # Without an output, the job's state is in a temporary folder that other nodes cannot see.
        if options.address or (options.cluster_address() and has_output):
            return True
        if self.local.job.on_gpu:
            return self._needs_gpu_workers
        return self._has_ray or nominal_seconds / machine.cpus() > _SECONDS_THAT_REPAY_RAY

    @cached_property
    def _needs_gpu_workers(self) -> bool:
        """One answer for the whole job, since a process that has used a GPU keeps memory there.

        It comes before any input is read. A token for each byte allows for compressed files.
        """
        job = self.local.job
        tokens = sum(file.size for file in self._files)
        if self._options.limit:
            tokens = min(tokens, self._options.limit * job.sizing.most_tokens)
        return tokens * job.seconds_per_token > _SECONDS_THAT_REPAY_RAY or not has_gpu()

    def choose_arithmetic(self, has_output: bool) -> None:
        """For a new job. It is checked on the device that will compute."""
        job = self.local.job
        task = self.local.task
        needs_gpu = job.on_gpu and job.has_choice_of_arithmetic(self._options)
        if needs_gpu and self.wants_ray(0, has_output):
            on_core = replace(job, device=DEFAULT_DEVICE)
            seconds = _SECONDS_TO_COMPILE + _TOKENS_TO_CALIBRATE * on_core.seconds_per_token
            work = retried(ChooseArithmetic(self._options, nominal_seconds=seconds))
            (chosen,) = self.run(deque([work]), on_ray=True, role=Role.CHOOSE)
            job = job.with_arithmetic([chosen])
        else:
            job = job.with_chosen_arithmetic(task.models, self._options, task.threads)
        self.local = Worker(job, self.local.store, task.models, task.threads)

    def run(self, works: deque[Work[T]], on_ray: bool, role: Role = Role.COMPUTE) -> Iterator[T]:
        """Their results, as they finish. A work may add others to the queue."""
        if not on_ray or not works:
            return self._run_in_turn(works)
        if not self.local.job.on_gpu:
            role = Role.COMPUTE
        if self._dispatcher is None or role is not self._role:
            self._dispatcher = self._start_workers(role)
            self._role = role
        return self._dispatcher.run(works)

    def _run_in_turn(self, works: deque[Work[T]]) -> Iterator[T]:
        while works:
            yield self.run_here(works.popleft())

    def lanes(self, on_ray: bool) -> int:
        """How many shards `run_shards` can compute at once."""
        if on_ray and self._dispatcher:
            return self._dispatcher.lanes
        return roles.SHARDS_ON_A_GPU if self.local.job.on_gpu else 1

    def run_shards(self, works: deque[Work[T]], on_ray: bool) -> Iterator[T]:
        """As `run`, for works that compute shards. A GPU here gets several at once too."""
        if on_ray or not self.local.job.on_gpu:
            return self.run(works, on_ray)
        has_ended = threading.Event()
        report = self.local.advance

        def advance(rows: int, tokens: int) -> None:
            """Ctrl-C reaches only the main thread, so the others look for it between slices."""
            if has_ended.is_set():
                raise CancelledError
            report(rows, tokens)

        self.local.advance = advance
        pool = thread_pool(roles.SHARDS_ON_A_GPU, "shard")
        self.callback(pool.shutdown, cancel_futures=True)
        self.callback(has_ended.set)
        return self._run_in_threads(works, pool)

    def _run_in_threads(self, works: deque[Work[T]], pool: ThreadPoolExecutor) -> Iterator[T]:
        """Only the calls run there. The works stay on this thread, and so need no locks."""
        running: dict[Future[Any], Work[T]] = {}
        while works or running:
            while works and len(running) < roles.SHARDS_ON_A_GPU:
                work = works.popleft()
                running[pool.submit(perform, self.local, next(work))] = work
            done, _ = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                work = running.pop(future)
                try:
                    call = next_call(work, future.result())
                except StopIteration as finished:
                    yield finished.value
                else:
                    running[pool.submit(perform, self.local, call)] = work

    def run_here(self, work: Work[T]) -> T:
        outcome = None
        while True:
            try:
                call = next_call(work, outcome)
            except StopIteration as finished:
                return finished.value
            outcome = perform(self.local, call)

    def _staffing(self, role: Role) -> roles.Staffing:
        staff = roles.on_this_machine if self._is_private else roles.on_cluster
        return staff(self.local.job, self._options, role)

    def _start_ray(self) -> None:
        workers, threads, gpus = self._staffing(Role.COMPUTE)
        if not self._is_private:
            logger.info("Using an existing Ray cluster")
            self.enter_context(ray_session(self._options.cluster_address(), cpus=0))
            return
        assert workers
        assert threads
        logger.info("Starting a private Ray, with %d workers of %d threads", workers, threads)
        readers = self._staffing(Role.READ).workers or 0
        cpus = max(readers, workers * threads)
        self.enter_context(ray_session(None, cpus, workers * gpus))

    def _start_workers(self, role: Role) -> Dispatcher:
        """In place of any that have another role."""
        self.progress.set_workers(0)
        if not self._has_ray:
            self._start_ray()
            self._has_ray = True
            self.callback(self._stop_workers)
        from tokenmill.scheduler.ray_actors import RayCluster, Setup

        self._stop_workers()
        staffing = self._staffing(role)
        setup = Setup(self.local.job, self.local.store, role, staffing, self._shared_locations())
        cluster = RayCluster(setup)
        if staffing.gpus:
            release_memory()
            if not cluster.has_gpus():
                self.progress.note("The cluster has no GPU yet, so the job waits for one.")
        return Dispatcher(cluster, self.progress, staffing.calls_at_once)

    def _stop_workers(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()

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
