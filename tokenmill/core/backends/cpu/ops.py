"""The CPU back end: a model's operations, on the numba kernels. One instance serves one thread."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from tokenmill.core.backends.cpu.kernels import attention, linear, quantize
from tokenmill.core.backends.cpu.kernels import rows as row_kernels
from tokenmill.core.backends.cpu.kernels.elementary import ACTIVATIONS, LOG2_E
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.packing import Format, PackedMatrix, read_rows
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import Entrance, Heads, Matrix, Norm, padded
from tokenmill.core.shapes import BLOCK, HEAD_UNIT

_NO_ROWS, _NO_VALUES = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
WORTH_SHARING = 10**8  # multiplications: about five times the cost of waking a thread

Rounded = tuple[np.ndarray, np.ndarray]  # codes, and each row's terms


class CpuOps:
    def __init__(self, packed: Mapping[Matrix, PackedMatrix], attention_format: Format) -> None:
        self.packed, self.attention_format = packed, attention_format
        self.scratch = Scratch()
        # Set while this thread's batch is the only one, so that others can take a share of it.
        self.helpers: tuple[ThreadPoolExecutor, list[Scratch]] | None = None

    def share(self, count: int, work: int, run: Callable[[int, int, Scratch], None]) -> None:
        """Call `run` on ranges that cover `count` independent items."""
        if self.helpers is None or work < WORTH_SHARING:
            return run(0, count, self.scratch)
        pool, scratches = self.helpers
        shares = min(len(scratches) + 1, count, 2 * work // WORTH_SHARING)
        own, *others = pairwise(count * i // shares for i in range(shares + 1))
        futures = [pool.submit(run, *part, s) for part, s in zip(others, scratches, strict=False)]
        try:
            run(*own, self.scratch)
        finally:
            for future in futures:
                future.result()
        return None

    def lookup(
        self, table: Tensor, rows: np.ndarray, scale: float = 1.0, add_to: np.ndarray | None = None
    ) -> np.ndarray:
        out = self.scratch.get(
            "stream" if add_to is None else "a", len(rows), padded(table.shape[-1])
        )
        read_rows(table, rows, np.arange(len(rows)), out)
        if scale != 1:
            out *= scale
        return out if add_to is None else np.add(add_to, out, out=add_to)

    def enter(
        self, entrance: Entrance, rows: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        x = self.lookup(entrance.tables[0], rows[0])
        for table, picks in zip(entrance.tables[1:], rows[1:], strict=True):
            self.lookup(table, picks, add_to=x)
        x, products = self.norm(x, entrance.norm), self.packed[entrance.matrix].products
        if products is None:
            return x, self.linear(x, entrance.matrix)
        out = self.scratch.get("a", len(x), products.codes.shape[1])
        scales = self.scratch.get("scales", 1, len(x))  # as the norm left them
        row_kernels.add_rows(products.codes, rows + products.starts, scales, products.affine, out)
        return x, out

    def round(self, x: np.ndarray, packed: PackedMatrix) -> Rounded:
        rows = len(x) + linear.SPARE_ROWS
        codes = self.scratch.get("codes", rows, packed.inputs, packed.format)
        terms = self.scratch.get("terms", 2, 1 << rows.bit_length())
        quantize.round_rows(x, packed.input_channels, codes, terms)
        return codes, terms

    def linear(
        self,
        x: np.ndarray,
        matrix: Matrix,
        activation: str = "identity",
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        packed, kind = self.packed[matrix], ACTIVATIONS.index(activation)
        codes, terms = self.round(x, packed)  # so the result may overwrite x
        if add_to is None:
            sink = linear.GATE if matrix.gated else linear.STORE
            out = self.scratch.get("a", len(x), len(matrix.rows) // (1 + matrix.gated))
        else:
            sink, out = linear.ADD, add_to

        def run(start: int, stop: int, scratch: Scratch) -> None:
            packed.multiply(codes, terms, range(start, stop), scratch, sink, out, kind)

        if self.helpers:
            self.share(packed.blocks, len(x) * matrix.size, run)
        else:
            run(0, packed.blocks, self.scratch)
        return out

    def norm(self, x: np.ndarray, norm: Norm) -> np.ndarray:
        out, scales = self.scratch.get("normed", *x.shape), self.scratch.get("scales", 1, len(x))
        row_kernels.normalize(x, norm.affine, norm.width, norm.epsilon, norm.centre, out, scales)
        return out

    def rotate(
        self, qkv: np.ndarray, heads: Heads, turns: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> None:
        weights, epsilon = (norm.affine, norm.epsilon) if norm else (_NO_ROWS, 0.0)
        row_kernels.rotate(
            qkv, heads.count + heads.kv_count, rows, turns, weights, heads.size, epsilon
        )

    def attend(
        self, qkv: np.ndarray, source: Matrix, heads: Heads, batch: Batch, last: bool
    ) -> np.ndarray:
        used, width = heads.count * heads.width, heads.width
        out = self.scratch.get("attended", len(qkv), padded(used))
        if used % BLOCK:
            out[:, used:] = 0
        bias = _NO_ROWS
        if heads.bias is not None:
            beyond = max(0, batch.longest + LANES - heads.bias.shape[1] // 2)
            bias = np.ascontiguousarray(
                np.pad(heads.bias * np.float32(LOG2_E), ((0, 0), (beyond, beyond)), "edge")
            )
        sinks = _NO_VALUES if heads.sinks is None else heads.sinks * np.float32(LOG2_E)
        spans = batch.spans if last else batch.whole_spans
        blocks = batch.longest // attention.KEY_BLOCK + 1
        rows, units = blocks * attention.KEY_BLOCK, (0,) * (width // HEAD_UNIT)
        # An encoder's queries and keys from narrow codes have more error already than bytes add.
        # A decoder's keys have outliers, which cost more the longer the context.
        as_bytes = heads.ahead and not len(sinks) and self.packed[source].format is np.int8
        key_format = np.uint8 if as_bytes else self.attention_format

        def run(first: int, stop: int, scratch: Scratch) -> None:
            attention.attend(
                qkv, spans, heads.count, heads.kv_count, first, stop, units, heads.scale,
                heads.behind, heads.ahead, bias, sinks,
                scratch.get("keys", rows, width, key_format),
                scratch.get("values", rows, width, self.attention_format),
                scratch.get("steps", blocks, width + LANES),
                out,
            )  # fmt: skip

        self.share(heads.kv_count, 4 * len(qkv) * batch.longest * used, run)
        return out

    def take(self, x: np.ndarray, rows: np.ndarray, role: str) -> np.ndarray:
        return x.take(rows, axis=0, out=self.scratch.get(role, len(rows), x.shape[1]), mode="clip")

    def add(
        self,
        out: np.ndarray,
        x: np.ndarray,
        rows: np.ndarray | None = None,
        factors: np.ndarray | None = None,
    ) -> np.ndarray:
        """out[rows] += factors * x, where no row is named twice."""
        if rows is None or factors is None:
            return np.add(out, x, out=out)
        out[rows] += x * factors.astype(np.float32)[:, None]
        return out

    def pool(self, x: np.ndarray, batch: Batch, largest: bool) -> np.ndarray:
        """The mean or the maximum of each sequence's wanted tokens."""
        out = self.scratch.get("pooled", len(batch.bounds), x.shape[1])
        row_kernels.reduce_rows(x, batch.bounds, largest, out)
        return out

    def mean_squares(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        """The mean squared length of each sequence's wanted tokens."""
        out = np.empty(len(batch.bounds))
        row_kernels.mean_squares(x, batch.bounds, out)
        return out
