"""Read a job from a TOML file. Its keys are the command's options, and paths are relative to it."""

import os
import tomllib
from pathlib import Path
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.options import TASKS


def read_job_file(path: Path) -> dict[str, Any]:
    """`task`, `input` and `model` (both lists), `output`, and options."""
    try:
        values = {
            key.replace("-", "_"): value
            for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()
        }
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the job file {path}: {error}.") from None
    if values.get("task") not in TASKS:
        raise RequestError(f"The job file {path} must set task to one of {', '.join(TASKS)}.")

    def beside(key: str, name: Any) -> str:
        if not isinstance(name, str):
            raise RequestError(f"In {path}, {key} must be text, not {name!r}.")
        joined = os.path.join(path.parent, os.path.expanduser(name))
        on_hub = key == "model" and not os.path.exists(joined) and not name.startswith((".", "~"))
        return name if "://" in name or on_hub else joined

    for key in ("input", "model"):
        names = values.get(key, [])
        values[key] = [
            beside(key, name) for name in (names if isinstance(names, list) else [names])
        ]
    return values | {
        key: beside(key, values[key]) for key in ("output", "tokenizer", "report") if key in values
    }
