"""The command line. Each command imports what it needs, so that --help is instant."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import click

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.options import DECLARATIONS, check_options, flag
from tokenmill.progress import on_stderr, printable
from tokenmill.reports import tables, terminal
from tokenmill.version import __version__

Command = Callable[..., None]
_SHORT_FLAGS = {"context": ["-c", "--ctx-size"]}  # as llama-perplexity spells them
_TOKEN_OPTIONS = ("tokenizer", "add_bos", "add_eos", "parse_special")
_PLAIN_SWITCHES = ("overwrite", "dry_run")
_JSON = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else."
)


def _declared(names: Iterable[str]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name in reversed(list(names)):
            kind = DECLARATIONS[name].kind
            help = DECLARATIONS[name].help
            if kind is bool:
                spelling = (
                    flag(name) if name in _PLAIN_SWITCHES else f"{flag(name)}/{flag('no_' + name)}"
                )
                option = click.option(spelling, is_flag=True, default=None, help=help)
            else:
                type = (
                    click.Choice(kind)
                    if isinstance(kind, tuple)
                    else kind
                    if kind in (int, float)
                    else str
                )
                option = click.option(
                    flag(name), *_SHORT_FLAGS.get(name, ()), name, type=type, help=help
                )
            command = option(command)
        return command

    return decorate


def _show(value: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    click.echo(json.dumps(value) if as_json else "\n".join(lines))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Batch embedding, perplexity and reranking with GGUF models.

    A MODEL is a .gguf file, owner/repo/file.gguf on the Hugging Face hub, or a transformers or
    sentence-transformers folder or hub id.
    """


def _run_task(
    task: str,
    inputs: Sequence[str],
    models: Sequence[str],
    output: str | None,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    options = check_options(task, given)
    if not inputs or not models:
        raise RequestError(f"{task} needs an INPUT and a model (-m).")
    if len(models) > 1 and task != "compare":
        raise RequestError(f"{task} takes one model; use tokenmill compare for several.")
    if output is None and task in ("embed", "rerank") and not options.dry_run:
        raise RequestError(f"{task} needs an output (-o).")
    for name in ("keep", "per_token"):
        if output is None and getattr(options, name) is not None and not options.dry_run:
            raise RequestError(f"{flag(name)} is about the output's columns; give an output (-o).")
    if options.threads:
        os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    from tokenmill.io.source.memory import Paths
    from tokenmill.scheduler.run import run_job

    with redirect_stdout(sys.stderr):  # Ray prints a cluster's news there
        summary, _ = run_job(task, Paths(inputs), models, output, options, on_stderr())
    _show(summary, as_json, terminal.summary_lines(summary))


def _job_arguments(command: Command) -> Command:
    command = click.option(
        "-o", "--output", metavar="OUT", help="A folder, or one .parquet, .jsonl or .npy file."
    )(command)
    return click.option(
        "-m", "--model", "models", metavar="MODEL", multiple=True, help="The model."
    )(command)


def _add_task(task: str, help: str) -> None:
    def command(
        inputs: tuple[str, ...],
        models: tuple[str, ...],
        output: str | None,
        as_json: bool,
        file: str | None = None,
        **given: Any,
    ) -> None:
        if file is not None:
            inputs, given["protocol"] = (*inputs, file), given["protocol"] or "llama.cpp"
        _run_task(task, inputs, models, output, as_json, given)

    built = _JSON(
        _declared(name for name, declared in DECLARATIONS.items() if task in declared.tasks)(
            command
        )
    )
    if task in DECLARATIONS["protocol"].tasks:
        built = click.option("-f", "--file", help="A text file to score as llama-perplexity does.")(
            built
        )
    cli.command(task, help=help)(
        click.argument("inputs", metavar="INPUT...", nargs=-1)(_job_arguments(built))
    )


_add_task("embed", "Embed each row of a corpus.")
_add_task("perplexity", "Score a corpus with a language model.")
_add_task("rerank", "Score each row's document against its query.")
_add_task("compare", "Compare models with the first one, such as quantisations of it.")


@cli.command()
@click.argument("job", type=Path)
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@_job_arguments
@_JSON
@_declared(DECLARATIONS)
def run(
    job: Path,
    inputs: tuple[str, ...],
    models: tuple[str, ...],
    output: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run the job in a TOML file. Arguments and options override it."""
    from tokenmill.cli.job_file import read_job_file

    values = read_job_file(job)
    task, stored_inputs, stored_models, stored_output = (
        values.pop(key, None) for key in ("task", "input", "model", "output")
    )
    values |= {name: value for name, value in given.items() if value is not None}
    _run_task(
        task,
        inputs or stored_inputs,
        models or stored_models,
        output or stored_output,
        as_json,
        values,
    )


@cli.command()
@click.argument("output", metavar="OUT")
@_JSON
def status(output: str, as_json: bool) -> None:
    """Show the progress or the summary of a job."""
    from tokenmill.scheduler.status import read_status

    found = read_status(output)
    _show(found, as_json, terminal.summary_lines(found))


@cli.command()
@click.argument("model")
@_JSON
@_declared((*_TOKEN_OPTIONS, "pooling", "max_tokens", "prompt_name", "rerank_style"))
def inspect(model: str, as_json: bool, **given: Any) -> None:
    """Show what a job would use, where each setting comes from, and any problem."""
    from tokenmill.core.checkpoint.model_file import open_model
    from tokenmill.reports import describe

    facts = describe.inspect(open_model(model), check_options(None, given))
    _show(facts, as_json, terminal.inspection_lines(facts))


@cli.command()
@click.argument("text")
@click.option("-m", "--model", required=True, metavar="MODEL")
@click.option(
    "--special/--no-special", default=True, help="Whether to add BOS and EOS as the model does."
)
@_JSON
@_declared((*_TOKEN_OPTIONS, "input_type"))
def tokenize(text: str, model: str, special: bool, as_json: bool, **given: Any) -> None:
    """Show the ids and pieces that the model is given. A chat is a JSON list of messages."""
    from tokenmill.core.checkpoint.model_file import open_model
    from tokenmill.io.source.values import as_chat
    from tokenmill.reports import describe

    value = as_chat(text) if given["input_type"] == "chat" else text
    found = describe.tokenize(open_model(model), value, check_options(None, given), special)
    rows = [[piece, str(token)] for token, piece in zip(found["ids"], found["pieces"], strict=True)]
    _show(found, as_json, terminal.aligned([["Piece", "Id"], *rows]))


@cli.command()
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="FILE.gguf")
@click.option(
    "--type",
    "tensor_type",
    type=click.Choice(["f32", "f16", "bf16", "q8_0"]),
    help="Default: as stored.",
)
@click.option(
    "--vocab/--no-vocab", default=True, help="Without a vocabulary, the file takes token ids only."
)
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@_JSON
def convert(
    source: str, output: str, tensor_type: str | None, vocab: bool, overwrite: bool, as_json: bool
) -> None:
    """Convert a transformers or sentence-transformers model to a GGUF."""
    from tokenmill.core.checkpoint.convert.converter import convert_to_file

    path = convert_to_file(source, Path(output), tensor_type, vocab, overwrite)
    written = {"output": str(path), "bytes": path.stat().st_size}
    _show(written, as_json, [f"Wrote {printable(path)} ({tables.size(path.stat().st_size)})."])


@cli.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@_JSON
def cache_command(action: str, as_json: bool) -> None:
    """List or clear compiled kernels, converted models, packed weights and tokenizers."""
    from tokenmill.system import cache

    freed = cache.clear() if action == "clear" else 0
    entries = [{"kind": e.kind, "name": e.label, "bytes": e.size} for e in cache.entries()]
    total = sum(entry.size for entry in cache.entries())
    rows = sorted([e.kind, e.label, tables.size(e.size)] for e in cache.entries())
    lines = (
        [f"Freed {tables.size(freed)}."]
        if action == "clear"
        else list(terminal.aligned(rows, left=2))
    )
    lines.append(f"{printable(cache.directory())} holds {tables.size(total)}.")
    _show(
        {"directory": str(cache.directory()), "entries": entries, "bytes": total, "freed": freed},
        as_json,
        lines,
    )


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(status)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    try:
        cli.main(prog_name="tokenmill", standalone_mode=False)
    except TokenmillError as error:
        _fail(str(error), error.exit_status)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except click.Abort:
        _fail("Stopped; what was committed stays, and the same command resumes it.", 1)
    gc.freeze()  # spares the last collection, which takes a fifth of a short job
