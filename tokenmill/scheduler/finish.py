"""End a job whose parts are all there: sum it up, write its report, and publish it."""

import secrets
import time
from typing import Any

from tokenmill.events import EventLogger
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.retry import with_retries
from tokenmill.progress import printable
from tokenmill.scheduler import failures, publish, resume
from tokenmill.scheduler.assemble import assemble
from tokenmill.scheduler.changes import history
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.report import write_job_report
from tokenmill.scheduler.summary import add_up, summarize, summarize_again

logger = EventLogger(__name__)


class Finisher:
    def __init__(self, planner: Planner, plan: Plan, started: float) -> None:
        self._planner = planner
        self._plan = plan
        self._started = started
        self._request = planner.request
        self._options = planner.options
        self._store = planner.store

    def finish(self, driver: Driver, shards_outdated: int) -> dict[str, Any]:
        store = driver.store
        manifest = self._plan.manifest
        # Every byte is checked where these parts, or an earlier plan's, are about to be deleted.
        sums = add_up(driver, verify=bool(store.single_file or store.kind))
        summary = summarize(self._request, driver, sums, shards_outdated)
        summary |= history.describe(store, manifest.revision)
        self._write_report(self._with_run(summary, driver.tokens_per_second))

        store.check_owner(driver.target.owner)
        owner = secrets.token_hex(16)  # a new one, since a worker that was given up may yet wake
        store.take_over(owner)
        publish.record_parts(manifest, driver.parts())
        if store.single_file:
            driver.progress.begin(f"Writing {printable(store.output.base_name)}")
            with_retries(lambda: assemble(driver, driver.schema(), summary), store.output.name)
        summary = self._with_run(summary, driver.tokens_per_second)
        if store.single_file:
            publish.publish_file(store, manifest, summary)
        else:
            publish.publish_folder(store, manifest, driver.parts(), summary, owner)
        logger.info("Finished %d rows in %.1f s", summary["rows"], summary["seconds"])
        return summary

    def finish_file_again(self, record: FileRecord) -> dict[str, Any]:
        """A finished single file has no parts to add up."""
        resume.check_fill(record, self._options.fill)
        summary = self.repeat(record.summary)
        self._write_report(summary)
        publish.publish_file(self._store, self._plan.manifest, summary)
        return summary

    def repeat(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The summary of a job that had nothing to do. Nothing is written."""
        options = self._options
        failed = stored["failed_rows"] - stored["null_rows"]
        if options.max_errors is not None and failed > options.allowed_errors(stored["rows"]):
            detail = f"{self._store.output} is already written"
            raise failures.too_many_errors(failed, stored["rows"], options, detail)
        summary = summarize_again(self._request, stored)
        summary |= history.describe(self._store, self._plan.manifest.revision)
        return self._with_run(summary, tokens_per_second=0)

    def _write_report(self, summary: dict[str, Any]) -> None:
        if self._options.report:
            write_job_report(self._options.report, summary, self._plan, self._planner)

    def _with_run(self, summary: dict[str, Any], tokens_per_second: float) -> dict[str, Any]:
        return summary | {
            "output": self._store.output.name if self._planner.has_output else None,
            "seconds": time.monotonic() - self._started,
            "tokens_per_second": tokens_per_second,
        }
