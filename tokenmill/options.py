"""How an option is declared, and those that every task has. A task declares its own likewise.

The command line, job files and the Python API are all made from these declarations.
"""

import codecs
import dataclasses
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from tokenmill.errors import RequestError

_TABLES = ("csv", "tsv")
TEXT_FORMATS = ("text", "jsonl", "json", *_TABLES)
FORMATS = ("parquet", "arrow", *TEXT_FORMATS)
DEFAULT_DEVICE = "cpu"
_MOST_SHARES = 50_000

# The groups of `--help`, in order.
COMMON = "Common options"
TASK = "Task options"
INPUT = "Input options"
TOKENS = "Tokenizer options"
RUNNING = "Running options"
GROUPS = (COMMON, TASK, INPUT, TOKENS, RUNNING)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class WrongValue(Exception):
    """Raised by an option's `parse`, with the kind of value that it wants."""


def _require(condition: object, wanted: str) -> None:
    if not condition:
        raise WrongValue(wanted)


def _is_whole(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


@dataclass(frozen=True)
class Option:
    kind: type | tuple[str, ...]  # a type, or the choices
    help: str
    group: str = TASK
    least: int = 1  # of a whole number
    parse: Callable[[Any], Any] | None = None  # checks and converts a value, in place of `kind`
    aliases: tuple[str, ...] = ()  # other flags for it
    repeatable: bool = False  # whether its flag may be given several times, for a list
    negatable: bool = True  # whether a switch has a --no- form
    required: bool = False  # by a batch job
    loaded: bool = False  # whether a loaded model acts on it; it refuses the others
    about_output: bool = False  # whether it only changes the output's columns
    formats: tuple[str, ...] = ()  # of the input files that it is about, if it is about some

    def field(self) -> Any:
        """The field that declares it in a subclass of `Options`."""
        return dataclasses.field(default=None, metadata={"option": self})

    def checked(self, name: str, value: Any) -> Any:
        """The value in its usual form."""
        parse = self.parse or self._parse_by_kind
        try:
            return parse(value)
        except WrongValue as wanted:
            raise RequestError(f"{flag(name)} must be {wanted}, not {value!r}.") from None

    def _parse_by_kind(self, value: Any) -> Any:
        if isinstance(self.kind, tuple):
            _require(value in self.kind, f"one of {', '.join(self.kind)}")
        elif self.kind is int:
            _require(_is_whole(value) and value >= self.least, f"a whole number from {self.least}")
            return int(value)
        elif self.kind is float:
            _require(_is_whole(value) or isinstance(value, float), "a number")
        elif self.kind is list:
            return _names(value)
        elif self.kind is os.PathLike:
            return _path(value)
        elif self.kind is bool:
            _require(isinstance(value, bool), "true or false")
        else:
            _require(isinstance(value, str), "text")
        return value


def option(kind: type | tuple[str, ...], help: str, **details: Any) -> Any:
    """Declare a field of `Options`. The `details` are those of `Option`."""
    return Option(kind, help, **details).field()


def column_name(value: Any) -> str:
    """The columns of a CSV file without a header are numbered."""
    _require(_is_whole(value) or isinstance(value, str), "text")
    return str(value)


def _names(value: Any) -> Sequence[str]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    _require(isinstance(value, list | tuple), "a list of names")
    _require(all(isinstance(item, str) for item in value), "a list of names")
    return value


def _globs(value: Any) -> Sequence[str]:
    globs = value if isinstance(value, list | tuple) else [value]
    _require(all(isinstance(glob, str) and glob.strip("/") for glob in globs), "globs such as *.py")
    return tuple(globs)


def _path(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    _require(isinstance(value, str), "a path")
    return value


def _path_or_function(value: Any) -> Any:
    return value if callable(value) else _path(value)


def _count_or_percentage(value: Any) -> str:
    _require(re.fullmatch(r"\d+|\d+(\.\d+)?%", str(value)), "a count or a percentage")
    return str(value)


def _share(value: Any) -> tuple[int, int]:
    if isinstance(value, list | tuple):
        value = "/".join(map(str, value))
    wanted = f"I/N, with I from 0 to N - 1 and N up to {_MOST_SHARES:,}"
    _require(re.fullmatch(r"\d+/\d+", str(value)), wanted)
    index, count = map(int, value.split("/"))
    _require(index < count <= _MOST_SHARES, wanted)
    return index, count


def _character(value: Any) -> str:
    if value in ("tab", "\\t"):
        return "\t"
    _require(re.fullmatch(r"none|[^\r\n]", str(value)), "one character, or none")
    return str(value)


def _text_encoding(value: Any) -> str:
    try:
        name = codecs.lookup(value).name
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, TypeError, ValueError):
        raise WrongValue("an encoding such as utf-8, utf-16 or cp1252") from None
    return name


class _OfSomeTasks:
    """Options that code outside the tasks acts on. They stay None unless a task declares them."""

    add_eos: bool | None = None
    fill: float | None = None
    query_prompt: str | None = None
    report: str | None = None


@dataclass(frozen=True)
class Options(_OfSomeTasks):
    """What the user asked for. None leaves the choice to the model or the job."""

    column: str | None = option(
        str,
        "The column to read. Default: text, else the only one that could be meant.",
        group=COMMON,
        parse=column_name,
        loaded=True,
    )
    limit: int | None = option(int, "Use only the first N rows.", group=COMMON)
    precision: str | None = option(
        ("exact", "high", "fast", "auto"),
        "32-, 16- or 8-bit arithmetic. Default: auto for embed, else high.",
        group=COMMON,
        loaded=True,
    )
    dry_run: bool | None = option(
        bool,
        "Sample the input, and estimate the job without running it.",
        group=COMMON,
        negatable=False,
    )
    overwrite: bool | None = option(
        bool, "Replace an earlier job's files in the output.", group=COMMON, negatable=False
    )
    refresh: bool | None = option(
        bool,
        "Bring the output in line with inputs that were edited, removed or moved.",
        group=COMMON,
        negatable=False,
    )

    template: str | None = option(
        str, "Join several columns, as in '{title}: {body}'.", group=INPUT, loaded=True
    )
    input_type: str | None = option(
        ("text", "ids", "chat"),
        "What the column holds. Default: by its type.",
        group=INPUT,
        loaded=True,
    )
    keep: Sequence[str] | None = option(
        list, "Input columns to copy, as a,b. Default: all.", group=INPUT, about_output=True
    )
    include: Sequence[str] | None = option(
        list,
        "Read only a folder's files that match, such as '*.py'. May be repeated.",
        group=INPUT,
        parse=_globs,
        repeatable=True,
        formats=FORMATS,
    )
    exclude: Sequence[str] | None = option(
        list,
        "Leave out files and folders that match. May be repeated.",
        group=INPUT,
        parse=_globs,
        repeatable=True,
        formats=FORMATS,
    )
    format: str | None = option(
        FORMATS, "What the input files are. Default: by their names.", group=INPUT, formats=FORMATS
    )
    encoding: str | None = option(
        str,
        "Of text, JSON and CSV files, such as cp1252. Default: utf-8.",
        group=INPUT,
        parse=_text_encoding,
        formats=TEXT_FORMATS,
    )
    delimiter: str | None = option(
        str,
        "Between cells: a character, tab or none. Default: the one that fits.",
        group=INPUT,
        parse=_character,
        formats=_TABLES,
    )
    quote: str | None = option(
        str,
        'Around cells: a character, or none. Default: ", if it fits.',
        group=INPUT,
        parse=_character,
        formats=_TABLES,
    )
    text_unit: str | None = option(
        ("line", "paragraph", "file"),
        "A row of a text file. Default: line; file for Markdown, code and perplexity.",
        group=INPUT,
        formats=("text",),
    )
    header: bool | None = option(
        bool,
        "Whether CSV files have a header. Without, columns are 0, 1, ...",
        group=INPUT,
        formats=_TABLES,
    )

    tokenizer: str | Callable[[str], Sequence[int]] | None = option(
        os.PathLike,
        "A tokenizer.json to use instead of the model's.",
        group=TOKENS,
        parse=_path_or_function,
        loaded=True,
    )
    parse_special: bool | None = option(
        bool, "Read [SEP] or </s> in the text as control tokens.", group=TOKENS, loaded=True
    )
    add_bos: bool | None = option(
        bool,
        "Start with the BOS or CLS token. Default: as the model does.",
        group=TOKENS,
        loaded=True,
    )

    device: str | None = option(
        str, "cpu, or cuda for NVIDIA GPUs. Default: cpu.", group=RUNNING, loaded=True
    )
    workers: int | None = option(
        int,
        "Ray workers, one a GPU with cuda; 0 runs in this process. Default: by job size.",
        group=RUNNING,
        least=0,
    )
    threads: int | None = option(int, "Threads for each worker.", group=RUNNING, loaded=True)
    address: str | None = option(
        str, "A Ray cluster to join. Default: RAY_ADDRESS, else a private one.", group=RUNNING
    )
    array: tuple[int, int] | None = option(
        str, "Do share I (from 0) of N, as I/N, without Ray.", group=RUNNING, parse=_share
    )
    retry_failed: bool | None = option(
        bool, "Compute again the rows that have an _error.", group=RUNNING, negatable=False
    )
    shard_rows: int | None = option(
        int, "Rows in a shard. Default: up to a minute of work.", group=RUNNING
    )
    max_errors: str | None = option(
        str,
        "Failed rows to allow, as N or P%. Default: 1%, and at least 10.",
        group=RUNNING,
        parse=_count_or_percentage,
    )

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise RequestError("Give --column or --template, not both.")
        if self.quote not in (None, "none") and self.quote == self.delimiter:
            raise RequestError("--quote and --delimiter must differ.")
        if self.overwrite and (self.refresh or self.retry_failed):
            raise RequestError(
                "--overwrite keeps no result; leave out --refresh and --retry-failed."
            )
        if self.array and (self.address or self.workers):
            raise RequestError("A share of an --array runs without Ray; give it --threads instead.")

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def taken_from(cls, other: "Options") -> Self:
        """Those of the other's options that this class has too."""
        declared = cls.declared()
        return cls(**{name: value for name, value in other.given().items() if name in declared})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def allowed_errors(self, rows: int) -> int:
        if self.max_errors is None:
            return max(10, rows // 100)
        if self.max_errors.endswith("%"):
            return int(rows * float(self.max_errors.removesuffix("%")) / 100)
        return int(self.max_errors)

    def cluster_address(self) -> str | None:
        if self.address and self.workers == 0:
            raise RequestError("--workers 0 runs in this process; give it or --address, not both.")
        address = self.address or os.environ.get("RAY_ADDRESS")
        if self.workers == 0 or address == "local":
            return None
        return address


ADD_EOS = Option(
    bool, "End with the EOS or SEP token. Default: as the model does.", group=TOKENS, loaded=True
)
