"""The folder `_log` of an output. Each run of a job has its own files there, so none needs a lock.

A run's events are in `RUN.00000.log` and those that follow it, and its heartbeat is `RUN.json`.
"""

import os
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from tokenmill.events import Event
from tokenmill.io.location import TEMPORARY_NAME, Location
from tokenmill.progress import printable

LOG = "_log"
_RUN = r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}(-share\d+)?"
_HEARTBEAT = re.compile(rf"{_RUN}\.json")
_OWN_NAME = re.compile(rf"{_RUN}\.(json|json\.new|\d{{5,}}\.log)|{TEMPORARY_NAME.pattern}")
_SEGMENT_BYTES = 128 << 10
_MOST_UNWRITTEN_BYTES = 8 << 20
_URI_USER = re.compile(r"(?<=://)[^\s/:]*:[^\s@]*@")
_URI_OPTIONS = re.compile(r"(://[^\s?]*)\?[\w.-]+=[^\s'\")]*")


def timestamp(seconds: float) -> str:
    time = datetime.fromtimestamp(seconds, UTC)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def without_credentials(text: str) -> str:
    """A library's own message can repeat an address with its password or its signature."""
    return _URI_OPTIONS.sub(r"\1", _URI_USER.sub("", text))


def is_log_folder(location: Location) -> bool:
    return not location.info().is_file and all(map(_OWN_NAME.fullmatch, location.names()))


def heartbeat_files(output_folder: Location) -> list[Location]:
    """That of the run which started last comes first."""
    folder = output_folder / LOG
    names = filter(_HEARTBEAT.fullmatch, folder.names())
    return [folder / name for name in sorted(names, reverse=True)]


class RunLog:
    """Local files are not synced: that would slow a tiny job, and only a power cut needs it."""

    def __init__(self, output_folder: Location, started: float, share: int | None) -> None:
        time = datetime.fromtimestamp(started, UTC)
        self.name = f"{time:%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}"
        if share is not None:
            self.name += f"-share{share}"
        self._folder = output_folder / LOG
        self._unwritten = b""
        self._segment = 0
        self._in_segment = b""  # on an object store
        self._has_files = False

    def add_events(self, events: Iterable[Event]) -> None:
        """Those that cannot be written now are written with the next."""
        lines = []
        for event in events:
            text = printable(without_credentials(event.text))
            lines.append(f"{timestamp(event.time)} {text}\n")
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += "".join(lines).encode()
        if self._unwritten:
            self._append(self._unwritten)
            self._unwritten = b""

    def _append(self, data: bytes) -> None:
        location = self._new_file(f"{self._segment:05}.log")
        if location.is_local:
            with open(location.path, "ab") as file:
                file.write(data)
            return
        # An object cannot grow. It is written anew, until it is large enough to begin another.
        location.write(self._in_segment + data)
        self._in_segment += data
        if len(self._in_segment) >= _SEGMENT_BYTES:
            self._segment += 1
            self._in_segment = b""

    def write_heartbeat(self, data: bytes) -> None:
        location = self._new_file("json")
        if not location.is_local:
            location.write(data)
            return
        waiting = Path(location.plus(".new").path)
        waiting.write_bytes(data)
        os.replace(waiting, location.path)

    def _new_file(self, ending: str) -> Location:
        self._has_files = True
        if self._folder.is_local:
            Path(self._folder.path).mkdir(exist_ok=True)
        return self._folder / f"{self.name}.{ending}"

    def remove(self) -> None:
        if not self._has_files:
            return
        for name in self._folder.names():
            if name.startswith(self.name):
                (self._folder / name).delete()
        if not self._folder.names():
            self._folder.delete()
