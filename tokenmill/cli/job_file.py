"""Read a job from a TOML file. Its keys are the command's options, and paths are relative to it."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.errors import RequestError
from tokenmill.tasks.registry import TASKS, options_of


class JobFile(NamedTuple):
    task: str
    inputs: list[str]
    models: list[str]
    output: str | None
    options: dict[str, Any]  # not yet checked


def read_job_file(path: Path) -> JobFile:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the job file {path}: {error}.") from None
    values = {key.replace("-", "_"): value for key, value in document.items()}
    task = values.pop("task", None)
    if not isinstance(task, str) or task not in TASKS:
        raise RequestError(f"The job file {path} must set task to one of {', '.join(TASKS)}.")
    inputs = [_beside(path, "input", name) for name in _listed(values.pop("input", []))]
    models = [_beside(path, "model", name) for name in _listed(values.pop("model", []))]
    output = values.pop("output", None)
    if output is not None:
        output = _beside(path, "output", output)
    for name, declared in options_of(task).items():
        if declared.kind is os.PathLike and name in values:
            values[name] = _beside(path, name, values[name])
    return JobFile(task, inputs, models, output, values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _beside(job_file: Path, key: str, name: Any) -> str:
    """The path from the job file's folder, unless the name is a URL or a model on the hub."""
    if not isinstance(name, str):
        raise RequestError(f"In {job_file}, {key} must be text, not {name!r}.")
    path = os.path.join(job_file.parent, os.path.expanduser(name))
    on_hub = key == "model" and not os.path.exists(path) and not name.startswith((".", "~"))
    return name if "://" in name or on_hub else path
