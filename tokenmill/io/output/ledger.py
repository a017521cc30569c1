"""What a part records of its rows, so that a later run can use their results again."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.io.source.hashes import HASH

LINE = np.dtype(
    [
        ("hash", HASH),
        ("results", "<u4"),  # how many rows of the part it has: one, or one for each chunk
        ("failed", "?"),
        ("arithmetic_version", "<u2"),
    ]
)


class Ledger(NamedTuple):
    lines: np.ndarray  # [input row] of LINE
    hidden: pa.Table  # [result]: the task's columns that only totals need. There may be none


def first_results(lines: np.ndarray) -> np.ndarray:
    """[input row]: where its results begin in the part."""
    counts = lines["results"].astype(np.int64)
    return counts.cumsum() - counts
