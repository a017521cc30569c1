"""What a set of workers is for, and how many of them one machine holds."""

import math
from enum import Enum, auto
from typing import NamedTuple

from tokenmill.core.backends.cuda.devices import usable_gpus
from tokenmill.errors import RequestError
from tokenmill.job.job import Job
from tokenmill.options import Options
from tokenmill.system import machine

# A GPU would stand idle while one shard is read or written, so its worker has several in hand.
SHARDS_ON_A_GPU = 4
_WORKERS_ON_A_MACHINE = 16


class Role(Enum):
    """On CPUs, one set of workers does everything. A job on GPUs has a set for each role."""

    READ = auto()  # the inputs, on every core and with no GPU
    CHOOSE = auto()  # the arithmetic, on a GPU
    COMPUTE = auto()


class Staffing(NamedTuple):
    workers: int | None  # None: as many as the cluster's nodes hold
    threads: int | None  # of each. None: its node's CPUs, divided among that node's GPUs
    gpus: int  # of each

    @property
    def calls_at_once(self) -> int:
        return SHARDS_ON_A_GPU if self.gpus else 1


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
