"""Keep a second driver out of a local folder. An object store has no locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tokenmill.errors import RequestError
from tokenmill.io.location import Location

LOCK = "_lock"


@contextmanager
def locked(folder: Location, mode: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> Iterator[None]:
    if not folder.is_local:
        yield
        return
    try:
        os.makedirs(folder.path, exist_ok=True)
        lock = open((folder / LOCK).path, "ab+")  # noqa: SIM115
    except OSError as error:
        raise RequestError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, mode)
        except BlockingIOError:
            raise RequestError(f"Another job is writing to {folder}; wait for it to end.") from None
        except OSError:
            pass  # some cluster file systems have no locks either
        yield


def locked_with_other_shares(folder: Location) -> AbstractContextManager[None]:
    """It waits for a driver that has the folder to itself."""
    return locked(folder, fcntl.LOCK_SH)


def locked_when_free(folder: Location) -> AbstractContextManager[None]:
    return locked(folder, fcntl.LOCK_EX)


def is_locked(folder: Location) -> bool | None:
    """By a driver that has the folder to itself. None where that cannot be known."""
    if not folder.is_local:
        return None
    try:
        with open((folder / LOCK).path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
