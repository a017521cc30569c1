"""Turn what the user asked for into a job, its files and its output, or say what is wrong."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.core import machine
from tokenmill.core.model_file import ModelFile, open_model
from tokenmill.core.settings import EmbedSettings
from tokenmill.errors import RequestError
from tokenmill.io.columns import settle_reading
from tokenmill.io.inputs import InputFile, find_inputs
from tokenmill.io.memory import as_paths, read_memory
from tokenmill.io.reading import Reading
from tokenmill.io.store import Store
from tokenmill.job import Job, kind_of_work, make_job, requested_precision
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler.crew import cluster_address
from tokenmill.scheduler.precision import choose


@dataclass(frozen=True)
class Request:
    job: Job
    origins: dict[str, str]
    models: list[ModelFile]
    files: list[InputFile]
    options: Options

    @property
    def threads(self) -> int:
        return self.options.threads or machine.cpus()

    def describe_input(self) -> dict[str, Any]:
        """The part of a summary that says what was read."""
        return {"column": self.job.reading.column}

    def with_chosen_arithmetic(self) -> Job:
        precision = requested_precision(self.job.task, self.options)
        return self.job.with_arithmetic(
            [choose(model, self.job, precision, self.threads) for model in self.models]
        )


def make_request(
    task: str,
    data: Any,
    model_names: Sequence[str | os.PathLike[str]],
    store: Store,
    options: Options,
    progress: Progress,
) -> Request:
    if options.column is not None and options.template is not None:
        raise RequestError("Give --column or --template, not both.")
    if task == "rerank" and not options.query_column:
        raise RequestError("rerank needs --query-column.")
    if options.report and not (
        Path(options.report).absolute().parent.is_dir()
        and options.report.lower().endswith((".html", ".htm"))
    ):
        raise RequestError(
            f"--report needs a .html name in a folder that exists, not {options.report}."
        )
    paths = as_paths(data)
    files = find_inputs(paths, [store.folder, store.output], progress.note) if paths else []
    if not options.dry_run:
        store.check_ownership()

    models = [open_model(name) for name in model_names]
    if not models:
        raise RequestError("No model was given.")
    if not cluster_address(options):
        machine.check_fit(sum(model.size for model in models), options.workers or 1)
    whole_files = kind_of_work(task, models, options) == "perplexity" and options.input_type in (
        None,
        "text",
    )
    reading = Reading(
        column=options.column,
        template=options.template,
        input_type=options.input_type,
        second_column=options.query_column or options.prompt_column,
        group_column=options.group_by,
        text_unit=options.text_unit or ("file" if whole_files else "line"),
        header=options.header is not False,
        verbatim=options.protocol == "llama.cpp",
    )
    if paths:
        reading = settle_reading(files, reading)
    else:
        table, reading = read_memory(data, reading)
        files = [InputFile(None, table.nbytes, 0, table)]
    job, origins = make_job(task, models, options, reading)
    _check_npy(job, store, options)
    return Request(job, origins, models, files, options)


def _check_npy(job: Job, store: Store, options: Options) -> None:
    if not store.output.name.lower().endswith(".npy"):
        if options.fill is not None:
            raise RequestError("--fill applies only to a .npy output; other formats hold nulls.")
        return
    settings = job.settings
    if (
        job.task != "embed"
        or not isinstance(settings, EmbedSettings)
        or job.chunked
        or settings.pooling == "none"
    ):
        raise RequestError(
            "A .npy output holds one vector for each row; use a folder, .parquet or .jsonl "
            "for this job."
        )
    whole_numbers = {"int8": range(-128, 128), "binary": range(256)}.get(settings.dtype)
    if options.fill is not None and whole_numbers and options.fill not in whole_numbers:
        raise RequestError(f"--fill {options.fill} does not fit --dtype {settings.dtype}.")
