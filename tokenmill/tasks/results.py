"""Build and read the Arrow tables that hold a task's results.

A column whose name starts with a NUL is hidden: totals need it, and only a part's ledger holds it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

PARENT = "\0parent"  # the input row that each result belongs to
CHUNK = "chunk"  # a result's number among those of its row
CHUNK_TEXT = "chunk_text"
_BYTES_WORTH_A_SLICE = 32 << 10


def results_table(
    parents: Sequence[int] | np.ndarray, columns: dict[str, pa.Array], errors: dict[int, str]
) -> pa.Table:
    """The good results, with a row of nulls in its place for each error."""
    common = {PARENT: pa.array(parents, pa.int64()), "_error": pa.nulls(len(parents), pa.string())}
    good = pa.table(common | columns)
    if not errors:
        return good
    failed = {name: pa.nulls(len(errors), good[name].type) for name in good.column_names}
    failed[PARENT] = pa.array(errors, pa.int64())
    failed["_error"] = pa.array(errors.values(), pa.string())
    all_parents = np.concatenate([np.asarray(parents, int), list(errors)])
    order = np.argsort(all_parents, kind="stable")
    return pa.concat_tables([good, pa.table(failed)]).take(order)


def hidden_columns(results: pa.Table) -> list[str]:
    return [name for name in results.column_names if name.startswith("\0") and name != PARENT]


def take_results(results: pa.Table, places: np.ndarray) -> pa.Table:
    """Runs of them need no copy, and Arrow copies nested lists slowly."""
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    if results.nbytes < len(breaks) * _BYTES_WORTH_A_SLICE:
        return results.take(places)
    return pa.concat_tables(results.slice(run[0], len(run)) for run in np.split(places, breaks))


def list_column(values: pa.Array | np.ndarray, lengths: Sequence[int] | np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)


def matrix_column(matrix: np.ndarray) -> pa.Array:
    """A list for each row of the matrix."""
    rows, width = matrix.shape
    return list_column(matrix.ravel(), np.full(rows, width))


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """As float64, with NaN for null."""
    return np.array(column.to_numpy(), np.float64)


def flattened(column: pa.ChunkedArray) -> np.ndarray:
    """The values in a column of lists, or of lists of lists, end to end. Null lists have none."""
    values = column.combine_chunks()
    while pa.types.is_list(values.type):
        values = values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False))
