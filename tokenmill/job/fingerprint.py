"""A job's fingerprint holds its settings by name, and guards a resume against any change.

Settings at their defaults are left out, so that an output stays usable when an option is added.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from tokenmill.core.checkpoint.samples import sample_texts
from tokenmill.core.text.tokenizer import TextSettings
from tokenmill.errors import RequestError
from tokenmill.io.source.reading import Reading
from tokenmill.io.stored_json import digest
from tokenmill.tasks.registry import task_class_of

# Stored outputs rely on these, as on the defaults of `Reading` and of each task's `Settings`.
_DEFAULTS = {"device": "cpu", "tokenizer": None, "parse_special": False, "limit": None}


def with_defaults(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting that this version knows, for a fingerprint that any version wrote."""
    settings = dict(fingerprint)
    for name, default in _defaults(fingerprint).items():
        settings.setdefault(name, default)
    return settings


def without_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    fingerprint = dict(settings)
    for name, default in _defaults(settings).items():
        if name in fingerprint and fingerprint[name] == default:
            del fingerprint[name]
    return fingerprint


def _defaults(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    of_task = task_class_of(fingerprint).settings_class.defaults()
    return _DEFAULTS | Reading().fingerprint() | of_task


def tokenizer_identity(text: TextSettings) -> str | None:
    replacement = text.replacement
    if replacement is None:
        return None
    if isinstance(replacement, str):
        return hashlib.sha256(replacement.encode()).hexdigest()
    try:  # a function is known only by what it does
        return digest([list(map(int, replacement(sample))) for sample in sample_texts()])
    except Exception as error:
        raise RequestError(
            f"The tokenizer function must turn text into a list of ids, but raised {error!r}."
        ) from error
