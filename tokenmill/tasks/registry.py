"""Every task, by name, and the options that they have between them."""

import difflib
import pkgutil
from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from tokenmill.errors import RequestError
from tokenmill.options import Option, Options, flag
from tokenmill.tasks.declaration import Declaration

if TYPE_CHECKING:
    from tokenmill.tasks.base import Task

# Where each task's declaration is. A new task adds one line.
TASKS = {
    "embed": "tokenmill.tasks.embed:EMBED",
    "perplexity": "tokenmill.tasks.perplexity:PERPLEXITY",
    "rerank": "tokenmill.tasks.rerank:RERANK",
    "compare": "tokenmill.tasks.compare:COMPARE",
}


def declaration_of(task: str) -> Declaration:
    if task not in TASKS:
        raise RequestError(f"There is no task {task}; this version has {', '.join(TASKS)}.")
    return _imported(TASKS[task])


@cache
def _imported(name: str) -> Declaration:
    return pkgutil.resolve_name(name)


def task_class_of(stored: Mapping[str, Any]) -> "type[Task]":
    """The class that wrote a fingerprint or a summary."""
    return declaration_of(stored["task"]).task_class().stored_variant(stored)


def options_of(task: str) -> dict[str, Option]:
    return declaration_of(task).options.declared()


def all_options() -> dict[str, Option]:
    """Where several tasks declare one name, the first speaks for them."""
    return _options_of_any(tuple(TASKS)).declared()


def tasks_with(option: str) -> list[str]:
    return [task for task in TASKS if option in options_of(task)]


def check_options(task: str | None, given: dict[str, Any]) -> Options:
    """Options of the right types, for `task` or, if that is None, for any."""
    options_class = declaration_of(task).options if task else _options_of_any(tuple(TASKS))
    declared = options_class.declared()
    checked = {}
    for name, value in given.items():
        if name not in declared and not tasks_with(name):
            raise _unknown_option(name)
        if value is None:
            continue
        if name not in declared:
            raise RequestError(f"{flag(name)} does not apply to {task}.")
        checked[name] = declared[name].checked(name, value)
    return options_class(**checked)


def _unknown_option(name: str) -> RequestError:
    close = difflib.get_close_matches(name, all_options(), 1)
    if close:
        return RequestError(f"There is no option {name}; did you mean {close[0]}?")
    return RequestError(f"There is no option {name}.")


@cache
def _options_of_any(tasks: tuple[str, ...]) -> type[Options]:
    fields: dict[str, tuple[str, Any, Any]] = {}
    for task in tasks:
        for name, declared in options_of(task).items():
            fields.setdefault(name, (name, Any, declared.field()))
    return make_dataclass("AnyOptions", fields.values(), bases=(Options,), frozen=True)
