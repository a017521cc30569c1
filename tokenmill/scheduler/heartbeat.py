"""What each process of a job last said of itself, and whether it still lives."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.events import thread_pool
from tokenmill.io.location import Location
from tokenmill.io.output.log import heartbeat_files
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.stored_json import digest, from_json

RUNNING = "running"
DONE = "done"
WAITING = "waiting"  # an array's share is done, and others are not
FAILED = "failed"
INTERRUPTED = "interrupted"
LOST = "lost"  # it has gone without a word; only a reader can say so

_BEATS_MISSED = 6
_READ_AT_ONCE = 32


class Committed(msgspec.Struct):
    """What a run's parts hold, so that `status` need not open them."""

    plan: str  # a digest of its units
    is_share: bool  # or else these are all of the plan's parts
    counts: dict[str, int]
    shards: int
    size: int  # of the input that they cover
    bad_files: list[str]  # without the reasons, which may quote a row


class Heartbeat(msgspec.Struct, kw_only=True):
    run: str  # as its files in the log are named
    state: str
    error: str | None = None
    share: int | None = None
    shares: int | None = None
    host: str
    pid: int
    pid_space: str
    started: float  # since the epoch
    time: float
    interval: float  # seconds until the next beat
    stage: str
    rows_per_second: float
    tokens_per_second: float
    seconds_left: float | None
    workers: int | None
    retries: dict[str, int]
    committed: Committed | None  # once it has a plan


class Runs(NamedTuple):
    """In each, the last to start is first."""

    finishing: list[Heartbeat]  # those that together last finished the output
    later: list[Heartbeat]


def plan_of(manifest: Manifest) -> str:
    return digest(manifest.unit_ids)


def pid_space() -> str:
    """The same only for processes that see each other's ids. Containers may share a host's name."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # these are Linux's
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def read_runs(output_folder: Location) -> Runs:
    """However long the output's history, only its end is read."""
    files = heartbeat_files(output_folder)
    runs: list[Heartbeat] = []
    finishes: list[float] = []
    with thread_pool(_READ_AT_ONCE) as pool:
        for start in range(0, len(files), _READ_AT_ONCE):
            runs += filter(None, pool.map(_read, files[start : start + _READ_AT_ONCE]))
            finishes = sorted(run.time for run in runs if run.state == DONE)
            if len(finishes) >= 2:
                break
    finish_before, last_finish = [0.0, 0.0, *finishes][-2:]
    found = Runs([], [])
    for run in runs:
        if run.state == RUNNING or run.time > last_finish:
            found.later.append(run)
        elif run.time > finish_before:
            found.finishing.append(run)
    return found


def _read(location: Location) -> Heartbeat | None:
    try:
        heartbeat = from_json(location.read(), Heartbeat)
    except (FileNotFoundError, ValueError):  # removed just now, or cut by a power failure
        return None
    if heartbeat.state == RUNNING and _is_lost(heartbeat):
        heartbeat.state = LOST
    return heartbeat


def _is_lost(heartbeat: Heartbeat) -> bool:
    if time.time() - heartbeat.time > _BEATS_MISSED * heartbeat.interval:
        return True
    return heartbeat.pid_space == pid_space() and _has_exited(heartbeat.pid)


def _has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # which sends nothing
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    state = stat.rpartition(b")")[2].split()[0]
    return state == b"Z"  # its parent has yet to wait for it
