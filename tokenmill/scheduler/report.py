"""Write a job's HTML report, with excerpts of its worst rows from the input."""

from collections import deque
from typing import Any

from tokenmill.io.source.units import Stream
from tokenmill.job.destinations import check_report
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.retries import retried, seconds_to_reach_end
from tokenmill.workers.calls import ExcerptRows
from tokenmill.workers.worker import RowName


def write_job_report(path: str, summary: dict[str, Any], plan: Plan, planner: Planner) -> None:
    from tokenmill.reports.html import write_report

    check_report(path, planner.request.files)  # hours may have passed
    executor = planner.executor
    worst = [(row["file"], row["row"]) for row in summary.get("worst_rows", [])]
    by_unit: dict[int, set[RowName]] = {}
    for name in worst:
        by_unit.setdefault(_stream_holding(name, plan).index, set()).add(name)
    calls = []
    for index, rows in by_unit.items():
        stream = plan.streams[index]
        seconds = seconds_to_reach_end(planner.job, stream.unit)
        calls.append(ExcerptRows(stream, rows, seconds_to_reach=seconds))
    # An excerpt may run the model, and the driver may have no GPU.
    on_ray = planner.job.on_gpu and executor.wants_ray(0, planner.has_output)
    excerpts = {}
    for found in executor.run(deque(map(retried, calls)), on_ray):
        excerpts.update(found)
    write_report(path, summary, executor.local.task, [excerpts[name] for name in worst])


def _stream_holding(name: RowName, plan: Plan) -> Stream:
    file, row = name
    for stream in reversed(plan.streams):
        for span in stream.unit.spans:
            first_row = span.row_groups.first_row if span.row_groups else 0
            if span.name == file and first_row <= row:
                return stream
    raise AssertionError(name)
