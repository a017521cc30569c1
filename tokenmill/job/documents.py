"""The defaults for a corpus that holds documents, such as Markdown or source code.

A corpus can gain or lose its only document, so an output keeps the defaults that it began with.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.errors import MismatchError
from tokenmill.io.source.inputs import InputFile, is_document
from tokenmill.io.source.pieces import format_of
from tokenmill.io.source.reading import Reading
from tokenmill.options import Options, flag
from tokenmill.progress import Progress


def holds_documents(files: Sequence[InputFile], reading: Reading) -> bool:
    return any(is_document(file.name) and format_of(file, reading) == "text" for file in files)


def with_document_unit(
    reading: Reading, options: Options, has_documents: bool, stored: Mapping[str, Any] | None
) -> Reading:
    """`stored` holds the settings of the output's job, if it has one of this task."""
    asks_for_lines = options.text_unit == "line" or options.input_type in ("ids", "chat")
    by_line = asks_for_lines and reading.text_unit == "line"
    if stored is None:
        return replace(reading, documents_by_line=by_line)
    matters = has_documents and stored["text_unit"] == reading.text_unit
    if matters and stored["documents_by_line"] and not by_line:
        raise MismatchError(
            "The output holds a job that reads documents line by line; pass --text-unit line to "
            "go on with it, or --overwrite to read each document whole."
        )
    if matters and by_line and not stored["documents_by_line"]:
        raise MismatchError(
            "The output holds a job that reads each document whole; leave out --text-unit, or "
            "pass --overwrite."
        )
    return replace(reading, documents_by_line=stored["documents_by_line"])


def with_document_defaults(
    options: Options,
    defaults: Mapping[str, Any],
    reads_documents_whole: bool,
    stored: Mapping[str, Any] | None,
    progress: Progress,
) -> Options:
    """`defaults` are the task's, for documents that are read whole."""
    for name, value in defaults.items():
        if getattr(options, name) is not None:
            continue
        if stored is None and reads_documents_whole:
            progress.note(f"The input holds documents, so {flag(name)} is {value}.")
            options = replace(options, **{name: value})
        elif stored is not None and stored.get(name) == value:
            options = replace(options, **{name: value})
        elif stored is not None and reads_documents_whole:
            progress.note(
                f"The output's job has {flag(name)} {stored.get(name)}. A new job on documents "
                f"would have {flag(name)} {value}; pass --overwrite for that."
            )
    return options
