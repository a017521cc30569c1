"""The serve command."""

import logging
from dataclasses import fields, replace
from typing import Any

import click

from tokenmill.cli.parameters import GroupedCommand, GroupedOption, click_options
from tokenmill.errors import RequestError
from tokenmill.options import INPUT, RUNNING, flag
from tokenmill.server.config import API_KEY_VARIABLE, ServerConfig
from tokenmill.tasks.registry import all_options

_OWN_HELP = {
    "query_prompt": "Text to put before each query. Default: the job's, else the model's.",
    "threads": "Threads for each model. Default: one for each CPU.",
}


def _task_options() -> list[click.Parameter]:
    """Those of a loaded model, less the ones about a table's columns."""
    declared = {}
    for name, option in all_options().items():
        if option.loaded and option.group != INPUT and not name.endswith("column"):
            declared[name] = option
    del declared["chat_turns"]  # only a request can say that it holds chats
    for name, help in _OWN_HELP.items():
        declared[name] = replace(declared[name], help=help)
    return click_options(declared)


def _limit(name: str, help: str) -> GroupedOption:
    default = getattr(ServerConfig, name)
    if default:
        help += f" Default: {default}."
    kind = click.IntRange(1)
    return GroupedOption(flag(name), type=kind, default=default, help=help, group=RUNNING)


_PARAMETERS = [
    GroupedOption(
        "-m",
        "--model",
        "models",
        multiple=True,
        required=True,
        metavar="MODEL|OUT",
        help="A model, or a job's output for its model and settings. May be repeated.",
    ),
    GroupedOption("--name", "names", multiple=True, help="What clients call each model, in order."),
    GroupedOption(
        "--host", default="127.0.0.1", help="Default: 127.0.0.1. Any but loopback needs an API key."
    ),
    GroupedOption(
        "--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000. 0 picks one."
    ),
    GroupedOption(
        "--api-key-file", metavar="FILE", help=f"Holds the API key. Default: {API_KEY_VARIABLE}."
    ),
    GroupedOption(
        "--accept-token-ids", is_flag=True, help="Embed token ids, as the model's own vocabulary's."
    ),
    GroupedOption("--quiet", is_flag=True, help="Log no line for each request."),
    *_task_options(),
    _limit("max_body_mb", "The largest body, in MiB."),
    _limit("max_inputs", "Inputs in a request."),
    _limit("max_queue", "Requests in the queue."),
    _limit("max_queue_tokens", "Waiting tokens that shut long requests out. Default: 256 passes."),
    _limit("pass_tokens", "Tokens in a pass. Default: 512 a thread, or 16,384 on a GPU."),
    GroupedOption(
        "--batch-folder",
        metavar="FOLDER",
        help="Keeps uploads and batches. Default: one for each port, in the user's data folder.",
        group=RUNNING,
    ),
    _limit("batch_quota_gb", "The most that uploads and batches' results may take, in GiB."),
    GroupedOption("--address", help="A Ray cluster that computes batches.", group=RUNNING),
    GroupedOption(
        "--drain-seconds",
        type=click.IntRange(1),
        default=60,
        help="How long open requests may take after SIGTERM. Default: 60.",
        group=RUNNING,
    ),
]


@click.command(cls=GroupedCommand, params=_PARAMETERS)
def serve(
    host: str, port: int, api_key_file: str | None, quiet: bool, drain_seconds: int, **given: Any
) -> None:
    """Serve models over HTTP, with the results that a job gives."""
    try:
        from tokenmill.server.guard import read_api_key
        from tokenmill.server.listen import listen
    except ModuleNotFoundError as error:
        raise RequestError(
            f"The server needs {error.name}; add the extra for it, as in pip install '.[serve]'."
        ) from None

    own = {
        field.name: given.pop(field.name) for field in fields(ServerConfig) if field.name in given
    }
    config = ServerConfig(**own, options=given)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tokenmill.server").setLevel(logging.INFO)
    if quiet:
        logging.getLogger("tokenmill.server.requests").setLevel(logging.WARNING)
    listen(config, host, port, read_api_key(api_key_file), drain_seconds)
