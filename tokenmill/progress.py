"""Report progress on stderr: a bar on a terminal, and an occasional line elsewhere."""

import sys
import time
from typing import Any

from rich import filesize

_SECONDS_BETWEEN_LINES = 30


def printable(text: object) -> str:
    """Text from a corpus or a model must not be able to send commands to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def file_size(count: float) -> str:
    return filesize.decimal(round(count))


class Progress:
    """Reports nothing. Use `on_stderr` for one that does."""

    is_shown = False

    def begin(
        self, stage: str, total: int | None = None, unit: str = "rows", done: int = 0
    ) -> None:
        self.stage = printable(stage)
        self.total = total
        self.unit = unit
        self.done = done
        self._done_before = done
        self._tokens = 0
        self._started = time.monotonic()

    def advance(self, count: int, tokens: int = 0) -> None:
        self.done += count
        self._tokens += tokens

    def note(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass

    def _figures(self) -> str:
        if not self.total:
            return ""
        seconds = max(time.monotonic() - self._started, 1e-3)
        newly_done = self.done - self._done_before
        parts = [f"{self.done:,}/{self.total:,} {self.unit}"]
        if self._tokens:
            parts.append(f"{self._tokens / seconds:,.0f} tokens/s")
        if newly_done:
            seconds_left = max(0, self.total - self.done) * seconds / newly_done
            parts.append(f"{duration(seconds_left)} left")
        return ", ".join(parts)


class _Lines(Progress):
    is_shown = True

    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def advance(self, count: int, tokens: int = 0) -> None:
        super().advance(count, tokens)
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.note(f"{self.stage}: {self._figures()}")

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)


class _Bar(Progress):
    is_shown = True

    def __init__(self) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(24),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            console=console.Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self._task: Any = None

    def begin(
        self, stage: str, total: int | None = None, unit: str = "rows", done: int = 0
    ) -> None:
        super().begin(stage, total, unit, done)
        if self._task is not None:
            self._bar.remove_task(self._task)
        figures = self._figures()
        self._task = self._bar.add_task(self.stage, total=total, completed=done, figures=figures)
        self._bar.start()

    def advance(self, count: int, tokens: int = 0) -> None:
        super().advance(count, tokens)
        self._bar.update(self._task, completed=self.done, figures=self._figures())

    def note(self, text: str) -> None:
        self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False)

    def close(self) -> None:
        self._bar.stop()


def on_stderr() -> Progress:
    return _Bar() if sys.stderr.isatty() else _Lines()
