"""Every option, once: the command line, job files and the Python API are all made from this."""

import difflib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tokenmill.errors import RequestError

TASKS = ("embed", "perplexity", "rerank", "compare")
_EMBED, _SCORE = ("embed", "compare"), ("perplexity", "compare")


class Declaration(NamedTuple):
    kind: type | tuple[str, ...]  # a type, or the choices
    help: str
    tasks: tuple[str, ...]
    least: int


def _option(
    kind: type | tuple[str, ...], help: str, tasks: tuple[str, ...] = TASKS, least: int = 1
) -> Any:
    return field(default=None, metadata={"declared": Declaration(kind, help, tasks, least)})


@dataclass(frozen=True)
class Options:
    """What the user asked for. None leaves the choice to the model or the job."""

    # Input
    column: str | None = _option(
        str, "The column to read. Default: text, else the only text column."
    )
    template: str | None = _option(str, "Join several columns, as in '{title}: {body}'.")
    input_type: str | None = _option(
        ("text", "ids", "chat"), "What the column holds. Default: by its type."
    )
    text_unit: str | None = _option(
        ("line", "paragraph", "file"), "A row of a text file. Default: line; file for perplexity."
    )
    header: bool | None = _option(
        bool, "Whether CSV files have a header. Without, columns are 0, 1, ..."
    )
    keep: Sequence[str] | None = _option(list, "Input columns to copy, as a,b. Default: all.")
    query_column: str | None = _option(str, "The column of queries.", ("rerank",))
    prompt_column: str | None = _option(
        str, "Score each row as the completion of this column.", _SCORE
    )
    group_by: str | None = _option(
        str, "Also report perplexity for each value of this column.", ("perplexity",)
    )
    limit: int | None = _option(int, "Use only the first N rows.")
    # Tokens
    tokenizer: str | Callable[[str], Sequence[int]] | None = _option(
        os.PathLike, "A tokenizer.json to use instead of the model's."
    )
    add_bos: bool | None = _option(
        bool, "Start with the BOS or CLS token. Default: as the model does."
    )
    add_eos: bool | None = _option(
        bool, "End with the EOS or SEP token. Default: as the model does.", (*_EMBED, "rerank")
    )
    parse_special: bool | None = _option(bool, "Read [SEP] or </s> in the text as control tokens.")
    # Embedding
    pooling: str | None = _option(
        ("cls", "mean", "last", "max", "none"), "Default: the model's.", (*_EMBED, "rerank")
    )
    normalize: bool | None = _option(
        bool, "Scale to unit length. Default: the model's pipeline, else on.", _EMBED
    )
    max_tokens: int | None = _option(
        int, "The longest input. Default: the model's.", (*_EMBED, "rerank")
    )
    long: str | None = _option(
        ("truncate", "chunk", "average", "error"),
        "What to do with longer rows. Default: truncate.",
        _EMBED,
    )
    overlap: int | None = _option(
        int, "Tokens that neighbouring chunks share. Default: 0.", _EMBED, least=0
    )
    prompt: str | None = _option(
        str, "Text to put before each row, or a Qwen3 reranker's instruction.", (*_EMBED, "rerank")
    )
    prompt_name: str | None = _option(
        str, "One of the prompts that the model stores, such as query.", _EMBED
    )
    query_prompt: str | None = _option(
        str, "Stored with the job, for its queries. Default: the model's query prompt.", ("embed",)
    )
    rerank_style: str | None = _option(
        ("qwen3",), "Score a plain language model as Qwen3-Reranker does.", ("rerank",)
    )
    dimensions: int | None = _option(int, "Keep the first N dimensions.", _EMBED)
    dtype: str | None = _option(
        ("float32", "float16", "int8", "binary"), "Default: float32.", ("embed",)
    )
    fill: float | None = _option(
        float, "The value that failed rows get in a .npy file.", ("embed",)
    )
    # Perplexity
    protocol: str | None = _option(
        ("document", "llama.cpp", "hf", "lm-eval"),
        "Which tokens are scored. Default: document.",
        _SCORE,
    )
    context: int | None = _option(int, "Tokens in a window.", _SCORE, least=2)
    stride: int | None = _option(
        int, "Tokens from one window to the next. Default: the context.", _SCORE
    )
    chunks: int | None = _option(int, "Score only the first N windows of a joined corpus.", _SCORE)
    per_token: bool | None = _option(
        bool, "Also write each scored token and its log-probability.", ("perplexity",)
    )
    chat_turns: str | None = _option(
        ("all", "assistant"), "Which turns of a chat are scored. Default: all.", _SCORE
    )
    report: str | None = _option(os.PathLike, "Write an HTML report to this file.", _SCORE)
    # Running
    precision: str | None = _option(
        ("exact", "high", "fast", "auto"),
        "32-, 16- or 8-bit arithmetic. Default: auto for embed, else high.",
    )
    device: str | None = _option(("cpu", "cuda"), "Only cpu is implemented.")
    workers: int | None = _option(
        int, "Ray workers; 0 runs in this process. Default: by job size.", least=0
    )
    threads: int | None = _option(int, "Threads for each worker.")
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
    return Options(**checked)


def _checked(name: str, value: Any) -> Any:
    kind, _, _, least = DECLARATIONS[name]
    valid: object
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if name == "max_errors":
        valid, wanted = (
            re.fullmatch(r"\d+|\d+(\.\d+)?%", value := str(value)),
            "a count or a percentage",
        )
    elif isinstance(kind, tuple):
        valid, wanted = value in kind, f"one of {', '.join(kind)}"
    elif kind is int:
        valid, wanted = whole and (value := int(value)) >= least, f"a whole number from {least}"
    elif kind is float:
        valid, wanted = whole or isinstance(value, float), "a number"
    elif kind is list:
        value = (
            [part.strip() for part in value.split(",") if part.strip()]
            if isinstance(value, str)
            else value
        )
        valid, wanted = (
            isinstance(value, list | tuple) and all(isinstance(v, str) for v in value),
            "a list of names",
        )
    elif kind is os.PathLike:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        valid, wanted = (
            isinstance(value, str) or (name == "tokenizer" and callable(value)),
            "a path",
        )
    else:
        value = str(value) if name.endswith("column") and whole else value
        valid, wanted = isinstance(value, kind), "text" if kind is str else "true or false"
    if not valid:
        raise RequestError(f"{flag(name)} must be {wanted}, not {value!r}.")
    return value
