"""Every option, once: the command line, job files and the Python API are all made from this."""

import codecs
import difflib
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tokenmill.errors import RequestError

TASKS = ("embed", "perplexity", "rerank", "compare")
_EMBED, _SCORE = ("embed", "compare"), ("perplexity", "compare")
_TABLES = ("csv", "tsv")
TEXT_FORMATS = ("text", "jsonl", "json", *_TABLES)
FORMATS = ("parquet", "arrow", *TEXT_FORMATS)


class Declaration(NamedTuple):
    kind: type | tuple[str, ...]  # a type, or the choices
    help: str
    tasks: tuple[str, ...]
    least: int
    loaded: bool  # whether a loaded model acts on it; it refuses the others
    formats: tuple[str, ...]  # of the input files that it is about, if it is about some


def _option(
    kind: type | tuple[str, ...],
    help: str,
    tasks: tuple[str, ...] = TASKS,
    least: int = 1,
    loaded: bool = False,
    formats: tuple[str, ...] = (),
) -> Any:
    declared = Declaration(kind, help, tasks, least, loaded, formats)
    return field(default=None, metadata={"declared": declared})


@dataclass(frozen=True)
class Options:
    """What the user asked for. None leaves the choice to the model or the job."""

    # Input
    column: str | None = _option(
        str,
        "The column to read. Default: text, else the only one that could be meant.",
        loaded=True,
    )
    template: str | None = _option(
        str, "Join several columns, as in '{title}: {body}'.", loaded=True
    )
    input_type: str | None = _option(
        ("text", "ids", "chat"), "What the column holds. Default: by its type.", loaded=True
    )
    format: str | None = _option(
        FORMATS, "What the input files are. Default: by their names.", formats=FORMATS
    )
    encoding: str | None = _option(
        str, "Of text, JSON and CSV files, such as cp1252. Default: utf-8.", formats=TEXT_FORMATS
    )
    delimiter: str | None = _option(
        str, "Between cells: a character, tab or none. Default: the one that fits.", formats=_TABLES
    )
    quote: str | None = _option(
        str, 'Around cells: a character, or none. Default: ", if it fits.', formats=_TABLES
    )
    text_unit: str | None = _option(
        ("line", "paragraph", "file"),
        "A row of a text file. Default: line; file for perplexity.",
        formats=("text",),
    )
    header: bool | None = _option(
        bool, "Whether CSV files have a header. Without, columns are 0, 1, ...", formats=_TABLES
    )
    keep: Sequence[str] | None = _option(list, "Input columns to copy, as a,b. Default: all.")
    query_column: str | None = _option(str, "The column of queries.", ("rerank",))
    prompt_column: str | None = _option(
        str, "Score each row as the completion of this column.", _SCORE, loaded=True
    )
    group_by: str | None = _option(
        str, "Also report perplexity for each value of this column.", ("perplexity",)
    )
    limit: int | None = _option(int, "Use only the first N rows.")
    # Tokens
    tokenizer: str | Callable[[str], Sequence[int]] | None = _option(
        os.PathLike, "A tokenizer.json to use instead of the model's.", loaded=True
    )
    add_bos: bool | None = _option(
        bool, "Start with the BOS or CLS token. Default: as the model does.", loaded=True
    )
    add_eos: bool | None = _option(
        bool,
        "End with the EOS or SEP token. Default: as the model does.",
        (*_EMBED, "rerank"),
        loaded=True,
    )
    parse_special: bool | None = _option(
        bool, "Read [SEP] or </s> in the text as control tokens.", loaded=True
    )
    # Embedding
    pooling: str | None = _option(
        ("cls", "mean", "last", "max", "none"),
        "Default: the model's.",
        (*_EMBED, "rerank"),
        loaded=True,
    )
    normalize: bool | None = _option(
        bool, "Scale to unit length. Default: the model's pipeline, else on.", _EMBED, loaded=True
    )
    max_tokens: int | None = _option(
        int, "The longest input. Default: the model's.", (*_EMBED, "rerank"), loaded=True
    )
    long: str | None = _option(
        ("truncate", "chunk", "average", "error"),
        "What to do with longer rows. Default: truncate.",
        _EMBED,
        loaded=True,
    )
    overlap: int | None = _option(
        int, "Tokens that neighbouring chunks share. Default: 0.", _EMBED, least=0, loaded=True
    )
    prompt: str | None = _option(
        str,
        "Text to put before each row, or a Qwen3 reranker's instruction.",
        (*_EMBED, "rerank"),
        loaded=True,
    )
    prompt_name: str | None = _option(
        str, "One of the prompts that the model stores, such as query.", _EMBED, loaded=True
    )
    query_prompt: str | None = _option(
        str,
        "Stored with the job, for its queries. Default: the model's query prompt.",
        ("embed",),
        loaded=True,
    )
    rerank_style: str | None = _option(
        ("qwen3",), "Score a plain language model as Qwen3-Reranker does.", ("rerank",), loaded=True
    )
    dimensions: int | None = _option(int, "Keep the first N dimensions.", _EMBED, loaded=True)
    dtype: str | None = _option(
        ("float32", "float16", "int8", "binary"), "Default: float32.", ("embed",), loaded=True
    )
    fill: float | None = _option(
        float, "The value that failed rows get in a .npy file.", ("embed",)
    )
    # Perplexity
    protocol: str | None = _option(
        ("document", "llama.cpp", "hf", "lm-eval"),
        "Which tokens are scored. Default: document.",
        _SCORE,
        loaded=True,
    )
    context: int | None = _option(int, "Tokens in a window.", _SCORE, least=2, loaded=True)
    stride: int | None = _option(
        int, "Tokens from one window to the next. Default: the context.", _SCORE, loaded=True
    )
    chunks: int | None = _option(int, "Score only the first N windows of a joined corpus.", _SCORE)
    per_token: bool | None = _option(
        bool, "Also write each scored token and its log-probability.", ("perplexity",)
    )
    chat_turns: str | None = _option(
        ("all", "assistant"), "Which turns of a chat are scored. Default: all.", _SCORE, loaded=True
    )
    report: str | None = _option(os.PathLike, "Write an HTML report to this file.", _SCORE)
    # Running
    precision: str | None = _option(
        ("exact", "high", "fast", "auto"),
        "32-, 16- or 8-bit arithmetic. Default: auto for embed, else high.",
        loaded=True,
    )
    device: str | None = _option(("cpu", "cuda"), "Only cpu is implemented.", loaded=True)
    workers: int | None = _option(
        int, "Ray workers; 0 runs in this process. Default: by job size.", least=0
    )
    threads: int | None = _option(int, "Threads for each worker.", loaded=True)
    address: str | None = _option(
        str, "A Ray cluster to join. Default: RAY_ADDRESS, else a private one."
    )
    shard_rows: int | None = _option(int, "Rows in a shard. Default: up to a minute of work.")
    max_errors: str | None = _option(
        str, "Failed rows to allow, as N or P%. Default: 1%, and at least 10."
    )
    overwrite: bool | None = _option(bool, "Replace an earlier job's files in the output.")
    dry_run: bool | None = _option(
        bool, "Sample the input, and estimate the job without running it."
    )

    def allowed_errors(self, rows: int) -> int:
        if self.max_errors is None:
            return max(10, rows // 100)
        number = float(self.max_errors.removesuffix("%"))
        return int(rows * number / 100 if self.max_errors.endswith("%") else number)

    def given(self) -> dict[str, Any]:
        return {name: value for name in DECLARATIONS if (value := getattr(self, name)) is not None}


DECLARATIONS: dict[str, Declaration] = {f.name: f.metadata["declared"] for f in fields(Options)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(task: str | None, given: dict[str, Any]) -> Options:
    """Options of the right types, for `task` or, if that is None, for any."""
    checked = {}
    for name, value in given.items():
        if name not in DECLARATIONS:
            close = difflib.get_close_matches(name, DECLARATIONS, 1)
            raise RequestError(
                f"There is no option {name}" + (f"; did you mean {close[0]}?" if close else ".")
            )
        if value is not None:
            if task and task not in DECLARATIONS[name].tasks:
                raise RequestError(f"{flag(name)} does not apply to {task}.")
            checked[name] = _checked(name, value)
    options = Options(**checked)
    if options.column is not None and options.template is not None:
        raise RequestError("Give --column or --template, not both.")
    if options.quote not in (None, "none") and options.quote == options.delimiter:
        raise RequestError("--quote and --delimiter must differ.")
    return options


def _checked(name: str, value: Any) -> Any:
    """The value in its usual form."""

    def require(condition: object, wanted: str) -> None:
        if not condition:
            raise RequestError(f"{flag(name)} must be {wanted}, not {value!r}.")

    kind = DECLARATIONS[name].kind
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if name == "max_errors":
        value = str(value)
        require(re.fullmatch(r"\d+|\d+(\.\d+)?%", value), "a count or a percentage")
    elif name in ("delimiter", "quote"):
        value = "\t" if value in ("tab", "\\t") else value
        require(re.fullmatch(r"none|[^\r\n]", str(value)), "one character, or none")
        value = str(value)
    elif name == "encoding":
        require(_is_text_encoding(value), "an encoding such as utf-8, utf-16 or cp1252")
        value = codecs.lookup(value).name
    elif isinstance(kind, tuple):
        require(value in kind, f"one of {', '.join(kind)}")
    elif kind is int:
        least = DECLARATIONS[name].least
        require(is_whole and value >= least, f"a whole number from {least}")
        value = int(value)
    elif kind is float:
        require(is_whole or isinstance(value, float), "a number")
    elif kind is list:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        is_list = isinstance(value, list | tuple)
        require(is_list and all(isinstance(item, str) for item in value), "a list of names")
    elif kind is os.PathLike:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        require(isinstance(value, str) or (name == "tokenizer" and callable(value)), "a path")
    else:
        value = str(value) if name.endswith("column") and is_whole else value
        require(isinstance(value, kind), "text" if kind is str else "true or false")
    return value


def _is_text_encoding(name: Any) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(name).name)
    except (LookupError, TypeError, ValueError):
        return False
    return True
