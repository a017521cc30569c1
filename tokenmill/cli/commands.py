"""The command line. Each command imports what it needs, so that --help is instant."""

import gc
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from tokenmill.cli.batch import run_command, task_command
from tokenmill.cli.parameters import click_options, json_option, show
from tokenmill.cli.serve import serve
from tokenmill.errors import TokenmillError
from tokenmill.progress import file_size, printable
from tokenmill.reports.columns import aligned
from tokenmill.tasks.registry import TASKS, check_options, declaration_of, options_of, tasks_with
from tokenmill.version import __version__

_TOKEN_OPTIONS = ("tokenizer", "add_bos", "add_eos", "parse_special")


def _parameters(*option_names: str) -> list[click.Parameter]:
    """--json, and some of the tasks' options."""
    declared = {}
    for name in option_names:
        declared[name] = options_of(tasks_with(name)[0])[name]
    return [json_option(), *click_options(declared)]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Batch embedding, perplexity and reranking with GGUF models.

    A MODEL is a .gguf file, owner/repo/file.gguf on the Hugging Face hub, or a transformers or
    sentence-transformers folder or hub id.
    """


for _task in TASKS:
    cli.add_command(task_command(declaration_of(_task)))
cli.add_command(run_command())
cli.add_command(serve)


@cli.command(params=[json_option()])
@click.argument("output", metavar="OUT")
def status(output: str, as_json: bool) -> None:
    """Show the progress or the summary of a job."""
    from tokenmill.reports.terminal import summary_lines
    from tokenmill.scheduler.status import read_status

    found = read_status(output)
    show(found, as_json, summary_lines(found))


@cli.command(
    params=_parameters(*_TOKEN_OPTIONS, "pooling", "max_tokens", "prompt_name", "rerank_style")
)
@click.argument("model")
def inspect(model: str, as_json: bool, **given: Any) -> None:
    """Show what a job would use, where each setting comes from, and any problem."""
    from tokenmill.core.checkpoint.model_file import open_model
    from tokenmill.reports import describe
    from tokenmill.reports.inspection import inspection_lines

    facts = describe.inspect(open_model(model), check_options(None, given))
    show(facts, as_json, inspection_lines(facts))


@cli.command(params=_parameters(*_TOKEN_OPTIONS, "input_type"))
@click.argument("text")
@click.option("-m", "--model", required=True, metavar="MODEL")
@click.option(
    "--special/--no-special", default=True, help="Whether to add BOS and EOS as the model does."
)
def tokenize(text: str, model: str, special: bool, as_json: bool, **given: Any) -> None:
    """Show the ids and pieces that the model is given. A chat is a JSON list of messages."""
    from tokenmill.core.checkpoint.model_file import open_model
    from tokenmill.io.source.values import as_chat
    from tokenmill.reports import describe

    value = as_chat(text) if given["input_type"] == "chat" else text
    found = describe.tokenize(open_model(model), value, check_options(None, given), special)
    rows = [[piece, str(token)] for token, piece in zip(found["ids"], found["pieces"], strict=True)]
    show(found, as_json, aligned([["Piece", "Id"], *rows]))


@cli.command(params=[json_option()])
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
def convert(
    source: str, output: str, tensor_type: str | None, vocab: bool, overwrite: bool, as_json: bool
) -> None:
    """Convert a transformers or sentence-transformers model to a GGUF."""
    from tokenmill.core.checkpoint.convert.converter import convert_to_file

    path = convert_to_file(source, Path(output), tensor_type, vocab, overwrite)
    written = {"output": str(path), "bytes": path.stat().st_size}
    show(written, as_json, [f"Wrote {printable(path)} ({file_size(path.stat().st_size)})."])


@cli.command("cache", params=[json_option()])
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
def cache_command(action: str, as_json: bool) -> None:
    """List or clear compiled kernels, converted models, packed weights and tokenizers."""
    from tokenmill.system import cache

    freed = cache.clear() if action == "clear" else 0
    entries = list(cache.entries())
    total = sum(entry.size for entry in entries)
    found = {
        "directory": str(cache.directory()),
        "entries": [{"kind": e.kind, "name": e.label, "bytes": e.size} for e in entries],
        "bytes": total,
        "freed": freed,
    }
    if action == "clear":
        lines = [f"Freed {file_size(freed)}."]
    else:
        lines = aligned(sorted([e.kind, e.label, file_size(e.size)] for e in entries), left=2)
    lines.append(f"{printable(cache.directory())} holds {file_size(total)}.")
    show(found, as_json, lines)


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
