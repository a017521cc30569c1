"""The CPUs and memory that this process may use, which in a container is less than the host's.

loky's `cpu_count` would not do: it reads only the root cgroup, so it misses the limits that Slurm
and systemd set on a group within it. It also rounds a quota up, and knows nothing of memory.
"""

import os
from pathlib import Path

from tokenmill.errors import RequestError

WORKER_BYTES = 400 << 20  # besides the weights, which workers share
_GPU_WORKER_BYTES = 2 << 30  # nominal: CUDA, Triton, a shard and its results
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_VERSION_2 = ""  # where version 1 names a controller


def cpus() -> int:
    counts = [_visible_cpus()]
    for group in _groups(_VERSION_2):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if quota.isdigit():
            counts.append(int(quota) // int(period))
    for group in _groups("cpu"):
        quota = _read(group / "cpu.cfs_quota_us")
        period = _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            counts.append(int(quota) // int(period))
    return max(1, min(counts))


def memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    settings = [_read(group / "memory.max") for group in _groups(_VERSION_2)]
    settings += [_read(group / "memory.limit_in_bytes") for group in _groups("memory")]
    limits = [int(setting) for setting in settings if setting.isdigit()]
    return min([installed, *limits])


def check_fit(model_bytes: int, workers: int) -> None:
    worker_bytes = workers * WORKER_BYTES
    available = memory()
    if model_bytes + worker_bytes > available:
        raise RequestError(
            f"The weights take {model_bytes / 2**30:.1f} GiB and {workers} worker(s) "
            f"{worker_bytes / 2**30:.1f} GiB more, but there is {available / 2**30:.1f} GiB "
            "of memory; use a smaller quantisation or fewer workers."
        )


def check_gpu_workers_fit(workers: int) -> None:
    """Their weights only pass through this machine's memory."""
    needed = workers * _GPU_WORKER_BYTES
    available = memory()
    if needed > available:
        raise RequestError(
            f"{workers} GPU worker(s) take {needed / 2**30:.1f} GiB of the machine's own memory, "
            f"but there is {available / 2**30:.1f} GiB; allow more, or use fewer --workers."
        )


def _visible_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, any of which may set a limit."""
    folders = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path).relative_to("/")
            folders += [_CGROUPS / controller / folder for folder in (group, *group.parents)]
    return folders


def _read(path: Path) -> str:
    """Empty where there is no such file. A limit that is not set reads "max" or "-1"."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
