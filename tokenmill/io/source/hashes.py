"""Know a row by its content: the values that a task computes on, and nothing else.

Stored outputs rely on these hashes. They are cryptographic, since a corpus may be anyone's text.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.io.python_values import python_values

HASH = np.dtype([("key", "<u8"), ("check", "<u8")])
# No UTF-8 text starts with these bytes.
_NULL = b"\xff"
_OTHER = b"\xfe"
_PAIR = b"\xfd"
_ROWS_AT_ONCE = 4096


def hash_texts(texts: pa.LargeStringArray) -> np.ndarray:
    """As `hash_values`, and faster."""
    encoded = texts.view(pa.large_binary()).fill_null(_NULL)
    hashes = [np.zeros(0, HASH)]
    for start in range(0, len(encoded), _ROWS_AT_ONCE):
        some = encoded.slice(start, _ROWS_AT_ONCE)
        hashes.append(_hash_each(some.to_numpy(zero_copy_only=False)))
    return np.concatenate(hashes)


def hash_values(values: Sequence[Any]) -> np.ndarray:
    return _hash_each(map(_as_bytes, values))


def hash_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _hash_each(_PAIR + pair.tobytes() for pair in np.column_stack([first, second]))


def hash_table(table: pa.Table) -> str:
    """Of rows in memory, which have no date. It does not matter how they are chunked."""
    total = hashlib.sha256()
    for batch in table.to_batches(_ROWS_AT_ONCE):
        rows = python_values(batch.to_struct_array())
        total.update("".join(map(repr, rows)).encode())
    return total.hexdigest()[:32]


def find_hashes(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each wanted hash, its first place among the others, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    found = pc.index_in(pa.array(wanted["key"]), pa.array(among["key"]))
    places = found.fill_null(-1).to_numpy().astype(np.int64)
    return np.where(among["check"][places] == wanted["check"], places, -1)


def _as_bytes(value: Any) -> bytes:
    if value is None:
        return _NULL
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return _OTHER + repr(value).encode()


def _hash_each(items: Iterable[bytes]) -> np.ndarray:
    digests = b"".join([hashlib.blake2s(item).digest() for item in items])
    return np.frombuffer(digests, HASH)[::2].copy()  # the first half of each
