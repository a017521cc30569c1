"""Turn what the user asked for into a job, its files and its output, or say what is wrong."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.backends import GPU
from tokenmill.core.checkpoint.model_file import ModelFile, open_model
from tokenmill.errors import RequestError
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import Store
from tokenmill.io.source.discovery import Inputs, find_inputs
from tokenmill.io.source.formats.delimited import DIALECT
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.memory import as_paths, read_memory
from tokenmill.io.source.peek import settle_reading, unseen_kept_columns
from tokenmill.io.source.pieces import format_of
from tokenmill.io.source.reading import Reading
from tokenmill.job.documents import holds_documents, with_document_defaults, with_document_unit
from tokenmill.job.fingerprint import with_defaults
from tokenmill.job.job import Job, make_job
from tokenmill.options import Options, flag
from tokenmill.progress import Progress
from tokenmill.system import machine
from tokenmill.tasks.registry import declaration_of

_SKIPPED_LISTED = 1000


@dataclass(frozen=True)
class Request:
    job: Job
    origins: dict[str, str]
    models: list[ModelFile]
    files: list[InputFile]
    options: Options
    skipped: dict[str, str]  # files that were left out, with the reason
    folders: list[str]  # that the arguments search, one each; none for rows in memory

    @property
    def threads(self) -> int:
        return self.options.threads or machine.cpus()

    def describe_input(self, schemas: Sequence[pa.Schema] = ()) -> dict[str, Any]:
        """The part of a summary that says what was read."""
        reading = self.job.reading
        dialects = set()
        for schema in schemas:
            metadata = schema.metadata or {}
            dialects.add(metadata.get(DIALECT, b""))
        skipped = sorted(self.skipped.items())[:_SKIPPED_LISTED]
        return {
            "column": reading.column,
            "template": reading.template,
            "input_type": reading.input_type,
            "dialects": [json.loads(dialect) for dialect in sorted(dialects) if dialect],
            "skipped_files": len(self.skipped),
            "skipped": [{"file": name, "reason": reason} for name, reason in skipped],
        }

    def with_chosen_arithmetic(self) -> Job:
        return self.job.with_chosen_arithmetic(self.models, self.options, self.threads)


def make_request(
    task: str,
    data: Any,
    model_names: Sequence[str | os.PathLike[str]],
    store: Store,
    options: Options,
    progress: Progress,
) -> Request:
    declaration = declaration_of(task)
    _check_required(task, options)
    if options.report:
        _check_report_name(Path(options.report))
    paths = as_paths(data)
    inputs = Inputs()
    if paths:
        inputs = find_inputs(
            paths,
            [store.folder, store.output],
            any_name=options.format is not None,
            include=options.include or (),
            exclude=options.exclude or (),
        )
    files = inputs.files
    if not options.dry_run:
        store.check_ownership()

    models = [open_model(name) for name in model_names]
    if not models:
        raise RequestError("No model was given.")
    if not options.cluster_address() and options.device != GPU:
        workers_here = 1 if options.dry_run else options.workers or 1
        machine.check_fit(sum(model.size for model in models), workers_here)
    task_class = declaration.task_class().variant(models, options)
    reading = task_class.input_columns(_common_reading(options), options)
    _check_file_options(files, reading, options)
    earlier = _earlier_job(task, store, options)
    stored = with_defaults(earlier.fingerprint) if earlier else None
    # A .npy holds no input column, but a job that began by reading them all goes on so.
    if _is_npy(store) and (earlier is None or earlier.keep is not None):
        reading = replace(reading, keep=())
    has_documents = holds_documents(files, reading)
    reading = with_document_unit(reading, options, has_documents, stored)
    if paths:
        reading = settle_reading(files, reading)
    else:
        table, reading = read_memory(data, reading)
        files = [InputFile(None, table.nbytes, 0, table)]
    defaults = task_class.document_defaults(one_result_a_row=_is_npy(store))
    reads_whole = has_documents and reading.document_unit == "file"
    chosen = with_document_defaults(options, defaults, reads_whole, stored, progress)
    job, origins = make_job(task, models, chosen, reading)
    _check_npy(job, store, options)
    if job.joined and options.keep:
        raise RequestError(
            "--keep does not apply when the corpus is joined, since a result is a window and "
            "not a row; leave it out, or use --protocol document."
        )
    for name in unseen_kept_columns(files, reading):
        progress.note(f"--keep names {name!r}, which the first rows lack; it must come later.")
    _note_left_out(inputs, progress)
    return Request(job, origins, models, files, options, inputs.skipped, inputs.folders)


def _earlier_job(task: str, store: Store, options: Options) -> Manifest | None:
    """The one that the output holds, if this run may go on with it."""
    if options.overwrite:
        return None
    earlier = store.manifest_if_readable()  # a run reports damage, and a dry run does not mind
    if earlier is None or earlier.fingerprint["task"] != task:
        return None
    return earlier


def _note_left_out(inputs: Inputs, progress: Progress) -> None:
    if inputs.skipped:
        name, reason = min(inputs.skipped.items())
        progress.note(f"Leaving out {len(inputs.skipped):,} file(s), such as {name} ({reason}).")
    for glob in inputs.idle_globs:
        progress.note(f"{glob} matches nothing.")


def _check_required(task: str, options: Options) -> None:
    for name, declared in options.declared().items():
        if declared.required and getattr(options, name) in (None, ""):
            raise RequestError(f"{task} needs {flag(name)}.")


def _check_report_name(path: Path) -> None:
    is_html = path.name.lower().endswith((".html", ".htm"))
    if not is_html or not path.absolute().parent.is_dir():
        raise RequestError(f"--report needs a .html name in a folder that exists, not {path}.")


def _common_reading(options: Options) -> Reading:
    return Reading(
        column=options.column,
        template=options.template,
        input_type=options.input_type,
        text_unit=options.text_unit or "line",
        header=options.header is not False,
        format=options.format,
        delimiter=options.delimiter,
        quote=options.quote,
        encoding=options.encoding,
        keep=None if options.keep is None else tuple(options.keep),
    )


def _check_file_options(files: Sequence[InputFile], reading: Reading, options: Options) -> None:
    present = {format_of(file, reading) for file in files}
    for name, value in options.given().items():
        formats = options.declared()[name].formats
        if formats and present.isdisjoint(formats):
            typed = flag(f"no_{name}") if value is False else flag(name)
            raise RequestError(
                f"{typed} is for {', '.join(formats)} files, and the input has none; leave it out."
            )


def _is_npy(store: Store) -> bool:
    return store.output.name.lower().endswith(".npy")


def _check_npy(job: Job, store: Store, options: Options) -> None:
    if not _is_npy(store):
        if options.fill is not None:
            raise RequestError("--fill applies only to a .npy output; other formats hold nulls.")
        return
    matrix = job.settings.npy_matrix
    if matrix is None:
        raise RequestError(
            "A .npy output holds one vector for each row; use a folder, .parquet or .jsonl "
            "for this job."
        )
    if options.keep:
        raise RequestError("A .npy output holds only vectors; leave out --keep.")
    if options.fill is not None and np.issubdtype(matrix.dtype, np.integer):
        limits = np.iinfo(matrix.dtype)
        if options.fill not in range(limits.min, limits.max + 1):
            dtype = options.given().get("dtype", matrix.dtype)
            raise RequestError(f"--fill {options.fill} does not fit --dtype {dtype}.")
