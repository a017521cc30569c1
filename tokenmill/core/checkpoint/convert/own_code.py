"""A folder can name Python code that replaces transformers'. Only known code is accepted.

That code is never run. What it computes is implemented here, or the model is refused.
"""

import re
from typing import Any

from tokenmill.core.models import MODEL_TYPES
from tokenmill.errors import RequestError


def refuse_unknown_code(auto_map: Any, model_type: Any, file: str) -> None:
    """A class is named `module.Class`, or `owner/repo--module.Class`."""
    known = MODEL_TYPES[model_type].own_code if model_type in MODEL_TYPES else None
    for name in _class_names(auto_map):
        if known is None or not re.fullmatch(known, name):
            raise unknown_code(file, f"{name}, in auto_map")


def unknown_code(file: str, name: str) -> RequestError:
    return RequestError(
        f"The model's {file} names code of its own ({name}), which is never run; use a version of "
        "the model that needs none."
    )


def _class_names(entry: Any) -> list[str]:
    """A tokenizer's entry is a pair of names, of which one may be null."""
    if isinstance(entry, dict):
        entry = list(entry.values())
    if isinstance(entry, list):
        return [name for item in entry for name in _class_names(item)]
    return [str(entry)] if entry else []
