"""The CPUs and memory that this process may use, which in a container is less than the host's."""

import math
import os
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import RequestError

WORKER_BYTES = 400 << 20  # besides the weights, which workers share
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limits(controller: str, name: str) -> list[list[str]]:
    """The words of a cgroup file, for this process's group and each group above it."""
    found = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for group in (Path(path), *Path(path).parents):
                    with suppress(OSError):
                        found.append(
                            (_CGROUPS / controller / group.relative_to("/") / name)
                            .read_text()
                            .split()
                        )
    return found


def cpus() -> int:
    allowed = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    old = zip(_limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=False)
    quotas = _limits("", "cpu.max") + [quota + period for quota, period in old]
    shares = [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, math.floor(min([allowed, *shares])))


def memory() -> int:
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for (limit,) in limits if limit.isdigit())])


def check_fit(model_bytes: int, workers: int) -> None:
    if model_bytes + workers * WORKER_BYTES > memory():
        raise RequestError(
            f"The weights take {model_bytes / 2**30:.1f} GiB and {workers} worker(s) "
            f"{workers * WORKER_BYTES / 2**30:.1f} GiB more, but there is "
            f"{memory() / 2**30:.1f} GiB "
            "of memory; use a smaller quantisation or fewer workers."
        )
