"""The commands that run a batch job: one for each task's declaration, and `run` for job files."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tokenmill.cli.parameters import GroupedCommand, GroupedOption, click_options, json_option, show
from tokenmill.errors import RequestError
from tokenmill.options import TASK, Options, flag
from tokenmill.progress import on_stderr, printable
from tokenmill.tasks.declaration import Declaration
from tokenmill.tasks.registry import all_options, check_options, declaration_of


def task_command(declaration: Declaration) -> click.Command:
    input_flag = declaration.input_flag

    def run_task(
        inputs: tuple[str, ...],
        models: tuple[str, ...],
        output: str | None,
        as_json: bool,
        verbose: bool,
        flagged_input: str | None = None,
        **given: Any,
    ) -> None:
        if input_flag and flagged_input is not None:
            inputs = (*inputs, flagged_input)
            given = input_flag.defaults | _without_nones(given)
        _run(declaration, inputs, models, output, as_json, verbose, given)

    parameters = _job_parameters("INPUT...", declaration.several_models)
    if input_flag:
        flags = (*input_flag.flags, "flagged_input")
        parameters.append(GroupedOption(*flags, group=TASK, help=input_flag.help))
    parameters += click_options(declaration.options.declared())
    return GroupedCommand(
        declaration.name, callback=run_task, params=parameters, help=declaration.help
    )


def run_command() -> click.Command:
    parameters = [
        click.Argument(["job"], type=Path),
        *_job_parameters("[INPUT]...", several_models=False),
        *click_options(all_options()),
    ]
    help = "Run the job in a TOML file. Arguments and options override it."
    return GroupedCommand("run", callback=_run_job_file, params=parameters, help=help)


def _job_parameters(inputs: str, several_models: bool) -> list[click.Parameter]:
    model_help = "A model; give it once for each." if several_models else "The model."
    output_help = "A folder, or one .parquet, .jsonl or .npy file."
    return [
        click.Argument(["inputs"], metavar=inputs, nargs=-1),
        GroupedOption("-m", "--model", "models", metavar="MODEL", multiple=True, help=model_help),
        GroupedOption("-o", "--output", metavar="OUT", help=output_help),
        json_option(),
        GroupedOption("-v", "--verbose", is_flag=True, help="Log each event, with its time."),
    ]


def _run_job_file(
    job: Path,
    inputs: tuple[str, ...],
    models: tuple[str, ...],
    output: str | None,
    as_json: bool,
    verbose: bool,
    **given: Any,
) -> None:
    from tokenmill.cli.job_file import read_job_file

    stored = read_job_file(job)
    options = stored.options | _without_nones(given)
    _run(
        declaration_of(stored.task),
        inputs or stored.inputs,
        models or stored.models,
        output or stored.output,
        as_json,
        verbose,
        options,
    )


def _without_nones(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def _run(
    declaration: Declaration,
    inputs: Sequence[str],
    models: Sequence[str],
    output: str | None,
    as_json: bool,
    verbose: bool,
    given: dict[str, Any],
) -> None:
    task = declaration.name
    options = check_options(task, given)
    if not inputs or not models:
        raise RequestError(f"{task} needs an INPUT and a model (-m).")
    if len(models) > 1 and not declaration.several_models:
        raise RequestError(f"{task} takes one model; use tokenmill compare for several.")
    if output is None and not options.dry_run:
        _check_without_output(declaration, options)
        options = replace(options, keep=())  # so that no other column is read
    if options.threads:
        os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    from tokenmill.io.source.memory import Paths
    from tokenmill.reports.terminal import summary_lines
    from tokenmill.scheduler.run import run_job

    log = _logging_to_stderr() if verbose else nullcontext()
    with log, redirect_stdout(sys.stderr):  # Ray prints a cluster's news on stdout
        summary, _ = run_job(task, Paths(inputs), models, output, options, on_stderr())
    show(summary, as_json, summary_lines(summary))


def _check_without_output(declaration: Declaration, options: Options) -> None:
    if declaration.needs_output:
        raise RequestError(f"{declaration.name} needs an output (-o).")
    for name in options.given():
        if options.declared()[name].about_output:
            raise RequestError(f"{flag(name)} is about the output's columns; give an output (-o).")


class _StderrHandler(logging.Handler):
    """It finds stderr anew for each event, since the progress bar swaps it to stay below them."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("tokenmill")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
