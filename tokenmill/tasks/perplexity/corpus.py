"""Join a corpus into one text, whose windows are the rows that shards cover."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import RequestError, RowError
from tokenmill.io.source.pieces import tidied
from tokenmill.io.source.reading import Reading
from tokenmill.tasks.perplexity.passages import Passage
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.windows import Window, lay_windows

WINDOW_READING = Reading(column="ids", input_type="ids", second_column="n_scored")
MAX_JOINED_CHARACTERS = 1 << 30
_TOKENS_IN_TABLE = 1 << 20
_MOST_CHARACTERS_IN_TOKEN = 256


def window_tables(
    tokenizer: Tokenizer, settings: ScoreSettings, values: Iterator[Any]
) -> Iterator[tuple[pa.Table, float]]:
    ids = _corpus_tokens(tokenizer, settings, values)
    least = 2 * settings.context if settings.protocol == "llama.cpp" else 2
    if len(ids) < least:
        raise RequestError(
            f"The text has {len(ids):,} tokens, and the {settings.protocol} protocol needs "
            f"{least:,}; use a smaller --context, or --protocol document."
        )
    bos = None
    if tokenizer.special.add_bos and settings.protocol == "llama.cpp":
        bos = tokenizer.special.bos
    windows = islice(lay_windows(len(ids), settings, has_bos=False), settings.chunks)
    windows_in_table = math.ceil(_TOKENS_IN_TABLE / settings.context)
    made = 0
    while some := list(islice(windows, windows_in_table)):
        columns = {
            "ids": [window.cut(ids, bos) for window in some],
            "n_scored": [window.n_scored for window in some],
            "first_token": [window.start for window in some],
        }
        made += len(some)
        fraction = max(some[-1].end / len(ids), made / (settings.chunks or math.inf))
        yield tidied(pa.table(columns), WINDOW_READING), fraction


def window_passage(tokenizer: Tokenizer, value: Any, n_scored: int) -> Passage | RowError:
    """One row of `window_tables`, as a passage."""
    if isinstance(value, RowError):
        return value
    ids = np.array(value, np.int32)
    n_bytes = None
    if tokenizer.is_text(""):
        n_bytes = tokenizer.splitter.count_bytes(ids[-n_scored:]).sum()
    return Passage(ids, [Window(0, len(ids) - n_scored, len(ids))], None, n_bytes)


def _corpus_tokens(
    tokenizer: Tokenizer, settings: ScoreSettings, values: Iterator[Any]
) -> np.ndarray:
    needed = (settings.chunks + 1) * settings.context if settings.chunks else None
    rows = _first_rows(values, needed)
    if rows and isinstance(rows[0], str) and not tokenizer.settings.ids_in_text:
        rows = [_joined_text(rows, settings.protocol)]
    parts = [np.zeros(0, np.int32)]
    for row in tokenizer.tokenize(rows, limit=needed):
        if isinstance(row, RowError):
            raise RequestError(f"The corpus cannot be joined: {row}.").quoting(str(row))
        parts.append(row.framed.ids())
    return np.concatenate(parts)


def _first_rows(values: Iterator[Any], needed_tokens: int | None) -> list[Any]:
    rows = []
    size = 0
    for value in values:
        rows.append(value)
        size += len(value)
        if size > MAX_JOINED_CHARACTERS:
            raise RequestError(
                "The joined corpus is over 1 GiB; pass --chunks, or use --protocol document."
            )
        if needed_tokens and size > _MOST_CHARACTERS_IN_TOKEN * needed_tokens:
            break
    return rows


def _joined_text(rows: list[str], protocol: str) -> str:
    if protocol == "hf":
        return "\n\n".join(rows)
    # As if the rows were the lines of a file, of which llama.cpp's -f drops the last newline.
    return "\n".join(row.removesuffix("\n") for row in rows)
