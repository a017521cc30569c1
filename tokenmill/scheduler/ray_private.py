"""Start a Ray that touches only loopback and is closed to other users, or join an existing one.

Left to its defaults, Ray listens on every interface, finds its address by routing towards a
public DNS server, and asks cloud metadata addresses who it is.
"""

import logging
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tokenmill.errors import RequestError
from tokenmill.system import cache

# The release whose private interfaces and tokens have been checked; see docs/development.md.
PRIVATE_RAY_RELEASE = "2.61"
# Ray reads its token once in a process, so all of that process's instances share one.
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what selects loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_OBJECT_STORE_BYTES = 100 << 20
_LONGEST_TEMPORARY_ROOT = 20  # Ray's socket paths must fit 107 bytes
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
# Ray's refusal lists the cluster's versions, then this process's.
_VERSIONS = re.compile(r"Ray: (\S+)\s+Python: (\S+)")


def caller_has_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def installed_ray() -> str:
    """Its version, without the time that it takes to import."""
    from importlib.metadata import version

    return version("ray")


def can_start_private_ray() -> bool:
    return installed_ray().startswith(f"{PRIVATE_RAY_RELEASE}.")


@contextmanager
def loopback_only() -> Iterator[None]:
    """While this lasts, any Ray node that this process starts stays on loopback."""
    from unittest import mock

    if not can_start_private_ray():
        raise RuntimeError(f"Ray {installed_ray()} is not known to stay on loopback.")
    root = tempfile.gettempdir()
    if len(root) > _LONGEST_TEMPORARY_ROOT:
        root = "/tmp"
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="tm", dir=root, ignore_cleanup_errors=True)
        )
        own = {"RAY_TMPDIR": folder, "TOKENMILL_CACHE": str(cache.directory())}
        stack.enter_context(mock.patch.dict(os.environ, _LOOPBACK_ONLY | own))
        imported_before = "ray" in sys.modules
        from ray._private import node, ray_constants

        if not imported_before:  # leave it as the caller would have found it
            ray_constants.ENABLE_RAY_CLUSTER = sys.platform == "linux"
        # These are private to Ray, and `patch` fails if one has gone. The API server is what
        # makes the metadata requests, and no setting turns it off.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch.object(node.Node, "start_api_server", return_value=None))
        for idle in ("start_monitor", "start_log_monitor"):  # nothing here scales, or shows logs
            stack.enter_context(mock.patch.object(node.Node, idle, return_value=None))
        yield


@contextmanager
def ray_session(address: str | None, cpus: int, gpus: int = 0) -> Iterator[None]:
    """The caller's own Ray if there is one, else the cluster at `address`, else a private Ray."""
    if caller_has_ray():
        yield
        return
    with ExitStack() as stack:
        if not address:
            stack.enter_context(loopback_only())
        import ray

        stack.callback(ray.shutdown)
        handler = signal.getsignal(signal.SIGTERM)
        if address:
            try:
                ray.init(address=address, **_QUIET)
            except Exception as error:
                raise _cannot_join(address, error) from None
        else:
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
                **_QUIET,
            )
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces it
        yield


def _cannot_join(address: str, error: Exception) -> RequestError:
    versions = _VERSIONS.findall(str(error))
    if len(versions) == 2:
        cluster, here = [f"Ray {ray} on Python {python}" for ray, python in versions]
        return RequestError(
            f"The cluster at {address} has {cluster}, and this process has {here}; install the "
            "cluster's versions here."
        )
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return RequestError(f"Cannot join the Ray cluster at {address} ({reason}).")
