"""Look up a model's first product instead of computing it.

The norm of a sum of table rows is linear in each row, apart from one scale for the token. So each
row can be centred, weighted and multiplied beforehand. With six layers, that is 4% of all products.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.packing import PackedMatrix, Products, read_weights
from tokenmill.core.backends.cpu.scratch import Scratch, aligned_copy
from tokenmill.core.models.parts import InputEmbedding

_MOST_BYTES = 100 << 20
_ROWS_AT_ONCE = 1024
_LARGEST_CODE = 32700  # an int16's limit, less room for the error of the product itself


def is_worth_storing(embedding: InputEmbedding) -> bool:
    rows = sum(table.shape[0] for table in embedding.tables)
    return 2 * rows * len(embedding.matrix.rows) <= _MOST_BYTES


def product_bytes(embedding: InputEmbedding) -> Iterator[bytes]:
    """The contents of `lay_out_products`'s memory, piece by piece."""
    matrix = replace(embedding.matrix, bias=0 * embedding.matrix.bias)
    packed = PackedMatrix(matrix, np.int16, None)
    packed.reside_in(aligned_copy(np.frombuffer(b"".join(packed.packed_bytes()), np.uint8)))
    ops = CpuOps({matrix: packed}, np.int16)

    # By Cauchy-Schwarz, no product is longer than its row's length times its weights'.
    weights = read_weights(matrix, matrix.rows, Scratch()).astype(np.float64)
    lengths = np.concatenate([np.linalg.norm(x, axis=1) for x in _weighted_rows(ops, embedding)])
    longest = lengths.max(initial=0, where=np.isfinite(lengths))  # the norm reports the others
    largest_products = longest * np.linalg.norm(weights, axis=1)
    scales = (largest_products / _LARGEST_CODE + 1e-30).astype(np.float32)
    _, norm_bias = embedding.norm.affine
    bias = embedding.matrix.bias + (weights * norm_bias).sum(axis=1)
    yield np.array([scales, bias], np.float32).tobytes()

    for x in _weighted_rows(ops, embedding):
        codes = np.rint(ops.linear(x, matrix) / scales)
        yield np.nan_to_num(codes).astype(np.int16).tobytes()


def _weighted_rows(ops: CpuOps, embedding: InputEmbedding) -> Iterator[np.ndarray]:
    """Every table's rows, with all of the norm applied but its scale and its bias."""
    norm = embedding.norm
    norm_weight, _ = norm.affine
    for table in embedding.tables:
        for start in range(0, table.shape[0], _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, table.shape[0])
            x = ops.lookup([table], [np.arange(start, stop)])
            if norm.centre:
                x = x - x[:, : norm.width].mean(axis=1, keepdims=True)
            yield x * norm_weight


def lay_out_products(embedding: InputEmbedding, memory: np.ndarray) -> Products:
    outputs = len(embedding.matrix.rows)
    starts = np.cumsum([0, *(table.shape[0] for table in embedding.tables[:-1])])
    affine, codes = np.split(memory, [8 * outputs])
    return Products(
        starts[:, None],
        codes.view(np.int16).reshape(-1, outputs),
        affine.view(np.float32).reshape(2, outputs),
    )
