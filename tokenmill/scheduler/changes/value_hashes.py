"""Hash the values of Arrow columns, so that rows can be compared across two schemas.

A wider type changes no hash: neither does a column or field that is null, nor 1.0 in place of 1.
Hashes are Python's own, which differ from process to process, so they are never stored.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.io.source.kinds import kind_of_type

_NULL = 0


def mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's last step: no two words give the same one, and each bit depends on all."""
    words = words.astype(np.uint64)
    words ^= words >> 30
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    return words ^ (words >> 31)


def hash_columns(columns: Iterable[tuple[str, pa.Array]], rows: int) -> np.ndarray:
    """[row], from each column's name and value, in any order of the columns."""
    total = np.zeros(rows, np.uint64)
    for name, column in columns:
        hashes = _hash_values(column)
        total += np.where(hashes == _NULL, _NULL, _tagged(name, hashes))
    return total


def _tagged(tag: str, words: np.ndarray) -> np.ndarray:
    return mixed(words.view(np.uint64) + np.uint64(hash(tag) % 2**64))


def _hash_values(values: pa.Array) -> np.ndarray:
    if values.null_count:
        hashes = np.full(len(values), _NULL, np.uint64)
        if values.null_count < len(values):
            is_valid = values.is_valid().to_numpy(zero_copy_only=False)
            hashes[is_valid] = _hash_values(values.drop_null())
        return hashes

    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _hash_values(values.storage)
    if pa.types.is_dictionary(kind):
        return _hash_values(values.dictionary_decode())
    if pa.types.is_integer(kind):
        return _tagged("whole", values.to_numpy().astype(np.int64))
    if pa.types.is_floating(kind):
        return _hash_floats(values.to_numpy().astype(np.float64))
    if pa.types.is_struct(kind):
        fields = zip(kind.names, values.flatten(), strict=True)
        return _tagged("struct", hash_columns(fields, len(values)))
    if pa.types.is_map(kind):
        entry = pa.struct([kind.key_field, kind.item_field])
        return _hash_lists(values.cast(pa.list_(entry)))
    if pa.types.is_nested(kind):  # Parquet has no unions, so it is a list
        return _hash_lists(values)
    if kind_of_type(kind) == "text" or pa.types.is_fixed_size_binary(kind):
        return _tagged("text", _hash_bytes(values))
    return _tagged(str(kind), _hash_bytes(values.cast(pa.string())))  # booleans, times, decimals


def _hash_floats(numbers: np.ndarray) -> np.ndarray:
    is_whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63)
    hashes = _tagged("float", numbers)
    hashes[is_whole] = _tagged("whole", numbers[is_whole].astype(np.int64))
    return hashes


def _hash_bytes(values: pa.Array) -> np.ndarray:
    objects = values.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(hash, objects), np.int64, len(objects))


def _hash_lists(lists: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(lists).to_numpy().astype(np.int64)  # [list]
    ends = np.cumsum(lengths)
    starts = ends - lengths
    places = np.arange(lengths.sum()) - np.repeat(starts, lengths)  # [item], in its own list
    items = mixed(_hash_values(lists.flatten()) + _tagged("place", places))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])
    return _tagged("list", sums[ends] - sums[starts])
