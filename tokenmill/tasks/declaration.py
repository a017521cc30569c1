"""What a task's command, Python function and job file are made from."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.options import Options

if TYPE_CHECKING:
    from tokenmill.tasks.base import Task


@dataclass(frozen=True)
class InputFlag:
    """A flag of the command that names an input, as another program spells it."""

    flags: tuple[str, ...]
    help: str
    defaults: dict[str, Any]  # the options that it implies


@dataclass(frozen=True)
class Declaration:
    """`--help` imports every declaration, so it names its task's class and does not import it."""

    name: str
    help: str  # of the command
    docstring: str  # of the Python function
    implementation: str  # the subclass of Task, as module:name
    options: type[Options] = Options  # a subclass adds the task's own
    needs_output: bool = True  # False if the summary alone is a useful answer
    several_models: bool = False
    default_precision: str = "high"
    input_flag: InputFlag | None = None

    def task_class(self) -> "type[Task]":
        return pkgutil.resolve_name(self.implementation)

    def precision(self, options: Options) -> str:
        """`auto` needs a check of the task's results, and a task that has one defaults to it."""
        if options.precision in (None, "auto"):
            return self.default_precision
        return options.precision
