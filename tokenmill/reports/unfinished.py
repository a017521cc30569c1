"""A job that is not finished, as a person reads it in a terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.progress import counted, duration, printable
from tokenmill.reports.columns import aligned

Summary = Mapping[str, Any]

_FILES_SHOWN = 10
_SHARES_SHOWN = 20
_SHARES_FIRST = ("failed", "lost", "interrupted", "running", "not started", "done")


def share_lines(summary: Summary) -> Iterator[str]:
    """Of an array's share that ended before the others."""
    yield (
        f"Share {summary['share']} of {summary['shares']} is done: {summary['rows']:,} rows, "
        f"{summary['tokens']:,} tokens in {duration(summary['seconds'])}."
    )
    if summary["rows_computed"] < summary["rows"]:
        yield f"This run computed {summary['rows_computed']:,} of those rows."
    yield printable(
        f"{summary['shares_ended']:,} of {summary['shares']:,} shares have ended. The last to "
        f"end finishes {summary['output']}."
    )


def status_lines(status: Summary) -> Iterator[str]:
    yield _headline(status)
    if status["state"] == "running":
        yield from _pace(status)
    elif status["state"] == "damaged":
        yield "Some of its files are missing or changed; the job's command mends them."
    yield from _problems(status)
    if status["shares"]:
        yield from _shares(status["processes"])
    else:
        for process in status["processes"]:
            yield printable(
                f"Process {process['pid']} on {process['host']} started at "
                f"{_time(process['started'])}, and was last heard at "
                f"{_time(process['last_heard'])}."
            )
    if status["processes"]:
        yield printable(f"Log: {status['log']}")


def pending_lines(pending: Summary) -> Iterator[str]:
    """Of a job that would change a finished one, and is not running."""
    yield f"An unfinished {pending['kind']} has {_rows_done(pending)}; its command resumes it."
    yield from _problems(pending)
    if pending["shares"]:
        yield from _shares(pending["processes"])


def _problems(status: Summary) -> Iterator[str]:
    if status["stopped_because"]:
        yield printable(status["stopped_because"])
    if status["bad_files"]:
        yield f"{counted(len(status['bad_files']), 'input file')} cannot be read:"
        yield from bad_files(status["bad_files"])
    yield from faults(status)


def faults(summary: Summary) -> Iterator[str]:
    """A summary that an earlier release stored has no causes."""
    if summary["failed_rows"]:
        line = f"{counted(summary['failed_rows'], 'row')} failed"
        if summary.get("errors"):
            line += f" ({_by_cause(summary['errors'])})"
        yield f"{line}; the _error column says why."
    if summary.get("retries"):
        yield f"Retries: {sum(summary['retries'].values()):,} ({_by_cause(summary['retries'])})."


def bad_files(files: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for file in files[:_FILES_SHOWN]:
        yield printable(f"  {file['reason'] or file['file']}")  # a reason names its file
    if len(files) > _FILES_SHOWN:
        yield "  and more, which --json lists."


def _rows_done(status: Summary) -> str:
    if not status["rows_total"]:
        return f"{status['rows']:,} rows"
    about = "about " if status["total_is_estimate"] else ""
    return f"{status['rows']:,} of {about}{status['rows_total']:,} rows"


def _by_cause(counts: Mapping[str, int]) -> str:
    return printable(", ".join(f"{cause}: {count:,}" for cause, count in counts.items()))


def _time(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:19]} UTC"


def _headline(status: Summary) -> str:
    state = status["state"].title()
    if status.get("kind"):
        state += f" ({status['kind']})"
    if not status["task"]:
        return f"{state}: nothing is planned yet."
    return f"{state}: {_rows_done(status)} are done, in {counted(status['shards_done'], 'part')}."


def _pace(status: Summary) -> Iterator[str]:
    if not status["stage"]:  # only its lock shows that it runs
        return
    parts = []
    if status["rows_per_second"]:
        parts.append(f"{status['rows_per_second']:,.1f} rows/s")
    if status["tokens_per_second"]:
        parts.append(f"{status['tokens_per_second']:,.0f} tokens/s")
    workers = status["workers"]
    parts.append(counted(workers, "worker") if workers else "waiting for workers")
    if status["seconds_left"] is not None:
        parts.append(f"about {duration(status['seconds_left'])} left")
    yield printable(f"{status['stage']}: {', '.join(parts)}.")


def _shares(processes: Sequence[Summary]) -> Iterator[str]:
    """Those that need attention come first."""
    in_order = sorted(processes, key=lambda process: _SHARES_FIRST.index(process["state"]))
    yield f"Shares: {_by_cause(Counter(process['state'] for process in in_order))}."
    started = [process for process in in_order if "host" in process]
    table = [["Share", "State", "Host", "Last heard", "Rows"]]
    for process in started[:_SHARES_SHOWN]:
        heard = _time(process["last_heard"])
        rows = f"{process.get('rows', 0):,}"
        table.append([str(process["share"]), process["state"], process["host"], heard, rows])
    yield from aligned(table, left=4)
    if len(started) > _SHARES_SHOWN:
        yield f"--json lists all {len(processes):,} shares."
    ended = ("done", "running")
    to_run = [process["share"] for process in processes if process["state"] not in ended]
    if to_run:
        yield f"Still to run: {_ranges(to_run)}"


def _ranges(numbers: Sequence[int]) -> str:
    """As Slurm's --array takes them: 0-3,7."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
