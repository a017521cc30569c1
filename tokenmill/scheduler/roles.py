"""What a set of workers is for, and how many of them one machine holds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from tokenmill.core.backends import GPU
from tokenmill.core.backends.cuda.devices import usable_gpus
from tokenmill.errors import RequestError
from tokenmill.events import EventLogger
from tokenmill.job.job import Job
from tokenmill.options import Options
from tokenmill.scheduler.ray_private import PRIVATE_RAY_RELEASE, installed_ray
from tokenmill.system import machine

logger = EventLogger(__name__)

# A GPU would stand idle while one shard is read or written, so its worker has several in hand.
SHARDS_ON_A_GPU = 4
_WORKERS_ON_A_MACHINE = 16
# Another job may take the same free CPUs first, and an autoscaler adds nodes for the workers that
# then wait. So a job grows by steps: this many workers, or this share of those that it has.
_WORKERS_IN_A_STEP = 16
_SHARE_IN_A_STEP = 0.25


class Role(Enum):
    """On CPUs, one set of workers does everything. A job on GPUs has a set for each role."""

    READ = auto()  # the inputs, on every core and with no GPU
    CHOOSE = auto()  # the arithmetic, on a GPU
    COMPUTE = auto()


class Staffing(NamedTuple):
    workers: int | None  # None: as many as the cluster has free room for
    threads: int | None  # of each. None: its node's CPUs, divided among that node's GPUs
    gpus: int  # of each

    @property
    def calls_at_once(self) -> int:
        return SHARDS_ON_A_GPU if self.gpus else 1

    @property
    def reserved_cpus(self) -> int:
        """By each worker. Its node's share of CPUs is not known yet, so that counts as 1."""
        return self.threads or 1


def workers_to_ask_for(staffing: Staffing, placed: int, free: Iterable[dict[str, float]]) -> int:
    """Those that a cluster has placed, and some that would fit in what its nodes have free."""
    room = 0
    for node in free:
        fit = node.get("CPU", 0) // staffing.reserved_cpus
        if staffing.gpus:
            fit = min(fit, node.get("GPU", 0))
        room += int(fit)
    step = max(_WORKERS_IN_A_STEP, int(placed * _SHARE_IN_A_STEP))
    return max(1, placed + min(room, step))  # asking for one makes an autoscaler act


def on_cluster(job: Job, options: Options, role: Role) -> Staffing:
    if not job.on_gpu:
        return Staffing(options.workers, options.threads or 1, gpus=0)
    if role is Role.READ:
        return Staffing(workers=None, threads=1, gpus=0)
    return Staffing(options.workers, options.threads, gpus=1)


def on_this_machine(job: Job, options: Options, role: Role) -> Staffing:
    if not job.on_gpu:
        return _on_cores(job, options)
    if role is Role.READ:
        return Staffing(min(machine.cpus(), _room_for_workers(0)), threads=1, gpus=0)
    workers = gpus_to_use(options)
    job.check_fit(workers)
    threads = options.threads or max(1, machine.cpus() // workers)
    return Staffing(workers, threads, gpus=1)


def without_private_ray(options: Options, note: Callable[[str], None]) -> Options:
    """The nearest that this process alone comes to the workers that `options` ask for."""
    if options.workers == 0:
        return options
    threads = options.threads
    if options.workers and options.threads:
        threads = min(options.workers * options.threads, machine.cpus())
    on_gpu = options.device == GPU
    means = "the first GPU" if on_gpu else f"{threads or machine.cpus()} thread(s)"
    message = (
        f"This runs in one process, on {means}, since Ray {installed_ray()} cannot be started "
        f"privately; for workers, install ray=={PRIVATE_RAY_RELEASE}.* or give --address."
    )
    logger.info(message)
    leaves_gpus_idle = on_gpu and gpus_to_use(options) > 1
    if options.workers or leaves_gpus_idle:
        note(message)
    return replace(options, workers=0, threads=threads)


def gpus_to_use(options: Options) -> int:
    """Of this machine's."""
    visible = len(usable_gpus())
    if options.workers == 0:
        return 1
    if options.workers and options.workers > visible:
        raise RequestError(
            f"Each worker needs a GPU of its own, and {visible} can be seen; lower --workers "
            f"{options.workers}, or leave it out."
        )
    return options.workers or visible


def _on_cores(job: Job, options: Options) -> Staffing:
    cpus = machine.cpus()
    if options.threads:
        threads = options.threads
    elif options.workers:
        threads = max(1, cpus // options.workers)
    else:
        model_bytes = sum(model.size for model in job.models)
        threads = math.ceil(cpus / _room_for_workers(model_bytes))
    workers = options.workers or max(1, cpus // threads)
    job.check_fit(workers)
    return Staffing(workers, threads, gpus=0)


def _room_for_workers(model_bytes: int) -> int:
    room = (machine.memory() - model_bytes) // (2 * machine.WORKER_BYTES)
    return min(_WORKERS_ON_A_MACHINE, max(1, room))
