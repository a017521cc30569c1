"""Try storage again after an error that may pass, with a pause that grows."""

import errno
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from tokenmill.errors import StorageError
from tokenmill.events import STORAGE, EventLogger, count_retry

logger = EventLogger(__name__)

T = TypeVar("T")
_LEAST_ATTEMPTS = 3
_LASTING_NUMBERS = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EFBIG,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}
# Arrow gives an object store's refusals no number.
_LASTING_WORDS = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET"
    r"|PERMISSION_DENIED|is a directory|Not a regular file"
)


def patience_seconds() -> float:
    """Every wait for storage or for a worker is a multiple of this."""
    return float(os.environ.get("TOKENMILL_PATIENCE_SECONDS", 120))


def may_pass(error: OSError) -> bool:
    if isinstance(error, FileNotFoundError | PermissionError):
        return False
    return error.errno not in _LASTING_NUMBERS and not _LASTING_WORDS.search(str(error))


def reason_of(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(". ")


class Backoff:
    """The pauses between attempts at one thing."""

    def __init__(self) -> None:
        self._failures = 0
        self._deadline = 0.0

    def after_failure(self) -> float | None:
        """Seconds to pause, or None if it is time to give up."""
        allowed = patience_seconds() / 6
        if self._failures == 0:
            self._deadline = time.monotonic() + allowed
        self._failures += 1
        if self._failures >= _LEAST_ATTEMPTS and time.monotonic() > self._deadline:
            return None
        pause = allowed * min(2**self._failures / 100, 1 / 4)
        # Workers that were throttled together must not all come back together.
        return pause * random.uniform(0.5, 1)


def with_retries(action: Callable[[], T], name: str) -> T:
    """An error that cannot pass, such as a missing file, is raised at once and as it is."""
    backoff = Backoff()
    while True:
        try:
            return action()
        except OSError as error:
            if not may_pass(error):
                raise
            pause = backoff.after_failure()
            if pause is None:
                raise StorageError(
                    f"Reading or writing {name} keeps failing ({reason_of(error)}); check the "
                    "storage and the network, then run the same command."
                ) from None
            # An object store's own message can repeat a signed address.
            cause = os.strerror(error.errno) if error.errno else "the store gave an error"
            logger.info("Retrying %s in %.1f s: %s", name, pause, cause)
            count_retry(STORAGE)
        time.sleep(pause)
