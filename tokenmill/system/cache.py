"""The user's cache of compiled kernels, converted models, packed weights and tokenizers.

An entry is a file, with a `.json` record of its checksum and a `.lock` beside it. Its name
comes from a hash of all that it depends on, so a stale entry is never found. A process holds a
shared lock on the entries that it uses, which keeps them from eviction.
"""

import atexit
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
import platformdirs

DEFAULT_LIMIT_GIB = 40.0
_NAME = "*-" + 32 * "[0-9a-f]"  # the folder may hold other people's files too
_PAGE_WORDS = 512
_PAGES_AT_ONCE = 64
_in_use: dict[Path, IO[bytes]] = {}  # the open lock files, by entry


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    label: str
    size: int
    last_used: float


def directory() -> Path:
    """The cache's folder, or a temporary one if that cannot be written."""
    chosen = os.environ.get("TOKENMILL_CACHE") or platformdirs.user_cache_dir("tokenmill")
    return _writable(chosen)


@cache
def _writable(chosen: str) -> Path:
    try:
        # Private, because the kernels in it are run.
        os.makedirs(chosen, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=chosen).close()
    except OSError:
        chosen = tempfile.mkdtemp(prefix="tokenmill-cache-")
        atexit.register(shutil.rmtree, chosen, ignore_errors=True)
    return Path(chosen).absolute()


def entry_name(kind: str, key: object) -> str:
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    return f"{kind}-{digest[:32]}.entry"


def fetch(kind: str, key: object, label: str, build: Callable[[Path], object]) -> Path:
    """The entry for `key`. If it is missing or damaged, one process calls `build(path)`."""
    path = directory() / entry_name(kind, key)
    if path in _in_use and path.exists():
        return path
    lease = path.with_suffix(".lock").open("ab")
    fcntl.flock(lease, fcntl.LOCK_SH)
    _in_use[path] = lease
    try:
        if not _intact(path):
            with _building(path):
                if not _intact(path):  # another process may have built it meanwhile
                    _build(path, kind, label, build)
                    _evict()
    except BaseException:
        _in_use.pop(path, lease).close()
        raise
    path.with_suffix(".json").touch()  # the time of its last use
    return path


def fetch_bytes(kind: str, key: object, label: str, build: Callable[[], bytes]) -> bytes:
    """As `fetch`, for a small value. A full disk costs the time to build it again."""
    value: bytes | None = None

    def write(path: Path) -> None:
        nonlocal value
        value = build()
        path.write_bytes(value)

    try:
        path = fetch(kind, key, label, write)
    except OSError:
        return build() if value is None else value
    try:
        return path.read_bytes()
    finally:
        with suppress(KeyError):  # another thread read the same entry
            _in_use.pop(path).close()


def entries() -> list[Entry]:
    """Every entry, the least recently used first."""
    found = []
    for record in directory().glob(f"{_NAME}.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            facts = json.loads(record.read_bytes())
            path = record.with_suffix(".entry")
            size = path.stat().st_size
            last_used = record.stat().st_mtime
            found.append(Entry(path, facts["kind"], facts["label"], size, last_used))
    return sorted(found, key=lambda entry: entry.last_used)


def clear() -> int:
    """Remove all that no running process uses, and return the bytes freed."""
    freed = 0
    for lock in directory().glob(f"{_NAME}.lock"):
        freed += _remove(lock.with_suffix(".entry"))
    return freed


@contextmanager
def _building(path: Path) -> Iterator[None]:
    with path.with_suffix(".building").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(path: Path, kind: str, label: str, build: Callable[[Path], object]) -> None:
    partial = path.with_suffix(f".partial{os.getpid()}-{threading.get_ident()}")
    for abandoned in _partial_files(path):
        abandoned.unlink(missing_ok=True)
    try:
        build(partial)
        record = {"kind": kind, "label": label, "checksum": _checksum(partial)}
        partial.replace(path)
        path.with_suffix(".json").write_text(json.dumps(record))
    finally:
        partial.unlink(missing_ok=True)


def _partial_files(path: Path) -> Iterator[Path]:
    return path.parent.glob(f"{path.stem}.partial*")


def _intact(path: Path) -> bool:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        return record["checksum"] == _checksum(path)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _checksum(path: Path) -> int:
    """A CRC of the sums of 4 KiB pages: it runs at memory speed, so every start can afford it."""
    words = np.empty(_PAGES_AT_ONCE * _PAGE_WORDS, np.uint64)
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(words.data):
            words.view(np.uint8)[size:] = 0
            page_sums = words.reshape(-1, _PAGE_WORDS).sum(axis=1)
            checksum = zlib.crc32(page_sums.data, checksum ^ size)
    return checksum


def _evict() -> None:
    """Remove the least recently used entries, until the cache is within its limit."""
    limit = float(os.environ.get("TOKENMILL_CACHE_GIB", DEFAULT_LIMIT_GIB)) * 2**30
    if _bytes_in_entries() <= limit:
        return
    found = entries()
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if excess > 0:
            excess -= _remove(entry.path)


def _bytes_in_entries() -> int:
    """Every build asks, so this reads no record."""
    total = 0
    for file in os.scandir(directory()):
        if file.name.endswith(".entry"):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
    return total


def _remove(path: Path) -> int:
    """Remove an entry unless a process uses it. Returns the bytes freed."""
    # The empty lock files stay: a process may be waiting on one.
    with path.with_suffix(".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return 0
        freed = 0
        for file in (path, path.with_suffix(".json"), *_partial_files(path)):
            with suppress(FileNotFoundError):
                freed += file.stat().st_size
                file.unlink()
        return freed
