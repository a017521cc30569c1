"""Render a chat template, one JSON request a line. Run as a script, in a process of its own.

A template is untrusted code. Jinja's sandbox keeps it from Python, and this process's limits
bound its time and memory.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS = 5
MEMORY_BYTES = 2 << 30
ADDED_CHARACTERS = 1 << 20  # beyond four times the messages' own


class _Generation(Extension):
    """`{% generation %}` marks an assistant's words in some templates, and prints nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> ImmutableSandboxedEnvironment:
    """As transformers sets it up, less whatever would make a result vary."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    # A fixed date, so that a row's result does not depend on the day that it runs.
    environment.globals["strftime_now"] = datetime.date(2025, 1, 1).strftime
    del environment.globals["lipsum"]
    del environment.filters["random"]
    return environment


@functools.cache
def _compile(source: str) -> Template:
    return _environment().from_string(source)


def _reply(source: str, request: str) -> dict[str, str]:
    """The `text`, or an `error`. One that comes of a limit also has the key `bounded`."""
    try:
        text = _compile(source).render(json.loads(request))
        text.encode()  # JSON can hold half of a surrogate pair, and a tokenizer cannot
    except MemoryError:
        return {"error": "it needs too much memory", "bounded": ""}
    except UnicodeEncodeError:
        return {"error": "the chat is not valid UTF-8"}
    except Exception as error:
        return {"error": str(error)[:300]}
    if len(text) > 4 * len(request) + ADDED_CHARACTERS:
        return {"error": "its output is too long", "bounded": ""}
    return {"text": text}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    source = json.loads(sys.stdin.readline())
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # the signal ends the process
        reply = _reply(source, request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
