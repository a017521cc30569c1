"""Look up a model's first product instead of computing it.

The norm of a sum of table rows is linear in each row, apart from one scale for the token. So each
row can be centred, weighted and multiplied beforehand. With six layers, that is 4% of all products.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.packing import PackedMatrix, Products, read_weights
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.parts import Entrance

_MOST_BYTES = 100 << 20
_ROWS_AT_ONCE = 1024


def is_worth_storing(entrance: Entrance) -> bool:
    rows = sum(table.shape[0] for table in entrance.tables)
    return 2 * rows * len(entrance.matrix.rows) <= _MOST_BYTES


def product_bytes(entrance: Entrance) -> Iterator[bytes]:
    """The contents of `lay_out_products`'s memory, piece by piece."""
    norm, matrix = entrance.norm, replace(entrance.matrix, bias=0 * entrance.matrix.bias)
    ops = CpuOps({matrix: PackedMatrix(matrix, np.int16, None)}, np.int16)

    def weighted(table: Tensor) -> Iterator[np.ndarray]:
        for start in range(0, table.shape[0], _ROWS_AT_ONCE):
            x = ops.lookup(table, np.arange(start, min(start + _ROWS_AT_ONCE, table.shape[0])))
            mean = x[:, : norm.width].mean(axis=1, keepdims=True) if norm.centre else 0
            yield (x - mean) * norm.affine[0]

    # By Cauchy-Schwarz, no product is more steps than an int16 holds.
    weights = read_weights(matrix, matrix.rows, Scratch()).astype(np.float64)
    lengths = np.concatenate(
        [np.linalg.norm(x, axis=1) for t in entrance.tables for x in weighted(t)]
    )
    longest = lengths.max(initial=0, where=np.isfinite(lengths))  # the norm reports the others
    steps = (longest * np.linalg.norm(weights, axis=1) / 32700 + 1e-30).astype(np.float32)
    bias = entrance.matrix.bias + (weights * norm.affine[1]).sum(axis=1)
    yield np.array([steps, bias], np.float32).tobytes()
    for table in entrance.tables:
        for x in weighted(table):
            yield np.nan_to_num(np.rint(ops.linear(x, matrix) / steps)).astype(np.int16).tobytes()


def lay_out_products(entrance: Entrance, memory: np.ndarray) -> Products:
    outputs = len(entrance.matrix.rows)
    starts = np.cumsum([0, *(table.shape[0] for table in entrance.tables[:-1])])
    affine, codes = np.split(memory, [8 * outputs])
    return Products(
        starts[:, None],
        codes.view(np.int16).reshape(-1, outputs),
        affine.view(np.float32).reshape(2, outputs),
    )
