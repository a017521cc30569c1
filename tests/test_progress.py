"""Progress on stderr, and the rates behind it."""

import io
import sys
import time

import pytest

from tokenmill import progress as module
from tokenmill.progress import Progress, on_stderr


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


def test_the_rate_follows_the_last_ten_minutes(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(module, "time", clock)
    progress = Progress()
    progress.begin("Computing", 1_000_000, done=500)
    assert progress.figures().seconds_left is None
    for rows_a_minute in [60] * 30 + [6000] * 30:
        clock.now += 60
        progress.advance(rows_a_minute, 7 * rows_a_minute)
    figures = progress.figures()
    assert figures.done == 500 + 30 * 6060
    assert figures.rate == pytest.approx(100)
    assert figures.tokens_per_second == pytest.approx(700)
    assert figures.seconds_left == pytest.approx((1_000_000 - figures.done) / 100)
    progress.total = 1000  # an estimate that was too low
    assert (progress.figures().total, progress.figures().seconds_left) == (figures.done, 0)


def test_a_wait_for_the_first_worker_is_no_part_of_the_rate(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(module, "time", clock)
    progress = Progress()
    progress.begin("Computing", 1000)
    progress.set_workers(0)
    clock.now += 300
    progress.set_workers(1)
    clock.now += 10
    progress.set_workers(2)
    progress.advance(50)
    assert progress.figures().rate == pytest.approx(5)


def wait_for(stream, text):
    deadline = time.monotonic() + 30
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


def test_plain_lines_come_also_while_nothing_advances(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LINES", 0.02)
    progress = on_stderr()
    progress.begin("Writing \x1b[2J\r", 2000)
    progress.set_workers(0)
    wait_for(stream, "0 of about 2,000 rows, waiting for workers")
    progress.set_workers(3)
    progress.advance(500, 9000)
    wait_for(stream, "left, 3 workers")
    wait_for(stream, "since the last result")
    progress.close()
    printed = stream.getvalue()
    assert printed.replace("\n", "").isprintable()
    time.sleep(0.06)
    assert stream.getvalue() == printed


def test_a_bar_follows_a_total_that_changes(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    progress = on_stderr()
    progress.begin("[red]Computing", 10)
    progress.total = 70
    try:
        wait_for(stream, "0 of about 70 rows")
    finally:
        progress.close()
    assert "[red]Computing" in stream.getvalue()
