"""Report progress on stderr: a bar on a terminal, and an occasional line elsewhere."""

import sys
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from rich import filesize

from tokenmill.events import EventLogger

logger = EventLogger(__name__)

_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_IN_RATE = 600  # long enough to span many shards, and short enough to follow a cluster
_BAR_WIDTH = 24


def printable(text: object) -> str:
    """Text from a corpus or a model must not be able to send commands to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def file_size(count: float) -> str:
    return filesize.decimal(round(count))


class Figures(NamedTuple):
    """Where a job stands at one moment."""

    stage: str
    unit: str
    done: int
    total: int | None
    workers: int | None  # None if the job's own process does the work
    rate: float  # units a second
    tokens_per_second: float
    seconds_left: float | None
    seconds_idle: float  # since the stage began or last advanced


class _Mark(NamedTuple):
    time: float
    done: int
    tokens: int


class Progress:
    """Shows nothing. Use `on_stderr` for one that does."""

    is_shown = False

    def __init__(self) -> None:
        self.workers: int | None = None
        self._lock = threading.Lock()  # other threads advance it, and read it
        self._start_stage("Starting", None, "rows", 0)

    def begin(
        self, stage: str, total: int | None = None, unit: str = "rows", done: int = 0
    ) -> None:
        """A total of rows is an estimate. Set `total` again as it improves."""
        logger.info("%s", stage)
        self._start_stage(stage, total, unit, done)

    def _start_stage(self, stage: str, total: int | None, unit: str, done: int) -> None:
        with self._lock:
            self.stage = printable(stage)
            self.total = total
            self.unit = unit
            self.done = done
            self._tokens = 0
            self._advanced = time.monotonic()
            self._marks = deque([_Mark(self._advanced, done, 0)])  # rates count from the first

    def advance(self, count: int, tokens: int = 0) -> None:
        with self._lock:
            now = time.monotonic()
            self.done += count
            self._tokens += tokens
            self._advanced = now
            if now - self._marks[-1].time >= 1:
                self._marks.append(_Mark(now, self.done, self._tokens))
            while len(self._marks) > 1 and now - self._marks[1].time > _SECONDS_IN_RATE:
                self._marks.popleft()

    def set_workers(self, count: int) -> None:
        with self._lock:
            if self.workers == 0 and self.done == self._marks[0].done:
                # A wait for the first worker says nothing of the rate.
                self._marks = deque([_Mark(time.monotonic(), self.done, self._tokens)])
            self.workers = count

    def note(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass

    def figures(self) -> Figures:
        with self._lock:
            now = time.monotonic()
            first = self._marks[0]
            seconds = max(now - first.time, 1e-3)
            rate = (self.done - first.done) / seconds
            total = max(self.total, self.done) if self.total else None
            return Figures(
                stage=self.stage,
                unit=self.unit,
                done=self.done,
                total=total,
                workers=self.workers,
                rate=rate,
                tokens_per_second=(self._tokens - first.tokens) / seconds,
                seconds_left=(total - self.done) / rate if total and rate else None,
                seconds_idle=now - self._advanced,
            )


def _describe(figures: Figures) -> str:
    parts = []
    if figures.total:
        about = "about " if figures.unit == "rows" else ""
        parts.append(f"{figures.done:,} of {about}{figures.total:,} {figures.unit}")
    elif figures.done:
        parts.append(f"{figures.done:,} {figures.unit}")
    if figures.tokens_per_second:
        parts.append(f"{figures.tokens_per_second:,.0f} tokens/s")
    if figures.seconds_left is not None:
        parts.append(f"about {duration(figures.seconds_left)} left")
    if figures.workers == 0:
        parts.append("waiting for workers")
    elif figures.workers:
        parts.append(counted(figures.workers, "worker"))
    if figures.seconds_idle >= _SECONDS_BETWEEN_LINES / 2:
        since = "since the last result" if figures.rate else "so far"
        parts.append(f"{duration(figures.seconds_idle)} {since}")
    return ", ".join(parts)


class _Lines(Progress):
    """A thread prints them, so that they also come while nothing advances."""

    is_shown = True

    def __init__(self) -> None:
        super().__init__()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._print_lines, daemon=True)
        self._thread.start()

    def _print_lines(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LINES):
            figures = self.figures()
            self.note(f"{figures.stage}: {_describe(figures)}".removesuffix(": "))

    def note(self, text: str) -> None:
        sys.stderr.write(printable(text) + "\n")  # in one piece, since two threads write
        sys.stderr.flush()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()


class _Bar(Progress):
    is_shown = True

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__()
        self._live = Live(console=Console(stderr=True), transient=True, get_renderable=self._render)

    def _render(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        figures = self.figures()
        bar = ProgressBar(figures.total, figures.done, width=_BAR_WIDTH)
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(figures.stage), bar, Text(_describe(figures)))
        return line

    def begin(
        self, stage: str, total: int | None = None, unit: str = "rows", done: int = 0
    ) -> None:
        super().begin(stage, total, unit, done)
        self._live.start(refresh=True)

    def note(self, text: str) -> None:
        self._live.console.print(printable(text), markup=False, highlight=False, emoji=False)

    def close(self) -> None:
        self._live.stop()


def on_stderr() -> Progress:
    """The caller must close it."""
    return _Bar() if sys.stderr.isatty() else _Lines()
