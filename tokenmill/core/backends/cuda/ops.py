"""A model's operations, on the Triton kernels. Every result is a new array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.core.backends.cuda import half, vocabulary
from tokenmill.core.backends.cuda.kernels import attention
from tokenmill.core.backends.cuda.kernels import rows as row_kernels
from tokenmill.core.backends.cuda.kernels.common import Scaled
from tokenmill.core.backends.cuda.kernels.dequantize import unpack_rows
from tokenmill.core.backends.cuda.kernels.experts import mix_experts, pick_experts
from tokenmill.core.backends.cuda.kernels.linear import Operand, multiply
from tokenmill.core.backends.cuda.kernels.quantize import quantize_rows
from tokenmill.core.backends.cuda.memory import Copies
from tokenmill.core.backends.cuda.packing import PackedMatrix
from tokenmill.core.backends.cuda.runtime import Array
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import (
    Heads,
    InputEmbedding,
    LanguageHead,
    Matrix,
    Mixture,
    Norm,
    padded,
)
from tokenmill.core.ragged import offsets_of


@dataclass(frozen=True)
class DeviceRows:
    """Activations. They are float16 where `half.py` can bound them, and otherwise float32."""

    values: Array  # [token, padded width]
    bound: float | None = None  # for float16: no value that they stand for is larger
    norm: Norm | None = None  # the one that made them, if any did
    rotated: "DeviceRows | None" = None  # after `rope`: the queries and keys

    @property
    def scaled(self) -> Scaled:
        if self.bound is None:
            return Scaled(self.values)
        return Scaled(self.values, half.scale_for(self.bound))


class CudaOps:
    """For one batch."""

    def __init__(
        self, copies: Copies, packed: Mapping[Matrix, PackedMatrix], is_exact: bool
    ) -> None:
        self.copies = copies
        self.runtime = copies.runtime
        self.packed = packed
        self.is_exact = is_exact
        self._plans: dict[tuple[int, int, np.dtype], list[attention.Plan]] = {}

    def _new(self, rows: int, width: int, bound: float | None = None) -> DeviceRows:
        if bound is None or self.is_exact:
            return DeviceRows(self.runtime.empty((rows, width), np.float32))
        return DeviceRows(self.runtime.empty((rows, width), np.float16), bound)

    def lookup(
        self, tables: Sequence[Tensor], rows: Sequence[np.ndarray], scale: float = 1.0
    ) -> DeviceRows:
        total = None
        for table, picks in zip(tables, rows, strict=True):
            assert 0 <= picks.min() <= picks.max() < len(table.data)  # a GPU would not notice
            out = self._new(len(picks), padded(table.shape[-1])).values
            raw = self.copies.of_tensor(table)
            sources = self.copies.of_array(picks)
            unpack_rows(self.runtime, raw, sources, out, scale=float(scale), addend=total)
            total = out
        return DeviceRows(total)

    def project_input(
        self, embedding: InputEmbedding, rows: Sequence[np.ndarray]
    ) -> tuple[DeviceRows, DeviceRows]:
        x = self.norm(self.lookup(embedding.tables, rows), embedding.norm)
        return x, self.linear(x, embedding.matrix)

    def operand(self, x: DeviceRows, packed: PackedMatrix) -> Operand:
        """`x` in the matrix's format."""
        if packed.format is np.float32:
            return Operand(row_kernels.to_float32(self.runtime, x.scaled))
        if x.values.dtype == packed.format:
            return Operand(x.values, scale=x.scaled.scale)
        return quantize_rows(self.runtime, x.scaled, packed.input_channels, packed.format)

    def linear(
        self,
        x: DeviceRows,
        matrix: Matrix,
        activation: str = "identity",
        add_to: DeviceRows | None = None,
    ) -> DeviceRows:
        bound = None
        if x.norm and add_to is None and not (matrix.exact or self.is_exact):
            bound = self.packed[matrix].source.bound_after(x.norm)
        width = len(matrix.rows) // 2 if matrix.gated else len(matrix.rows)
        out = self._new(len(x.values), width, bound)
        self._multiply(x, matrix, out.scaled, activation, add_to.scaled if add_to else None)
        return out

    def _multiply(
        self,
        x: DeviceRows,
        matrix: Matrix,
        out: Scaled,
        activation: str = "identity",
        addend: Scaled | None = None,
    ) -> None:
        packed = self.packed[matrix]
        operand = self.operand(x, packed)
        for panel in packed.panels():
            multiply(self.runtime, operand, panel, out, activation, matrix.gated, addend)

    def norm(self, x: DeviceRows, norm: Norm) -> DeviceRows:
        rows, width = x.values.shape
        out = self._new(rows, width, half.norm_bound(norm))
        affine = self.copies.of_array(norm.affine)
        row_kernels.normalize(self.runtime, x.scaled, norm, affine, out.scaled)
        return replace(out, norm=norm)

    def rope(
        self, qkv: DeviceRows, heads: Heads, table: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> DeviceRows:
        bound = None
        if qkv.bound is not None:
            bound = half.rotated_bound(qkv.bound, heads, table, norm)
        out = self._new(len(rows), (heads.count + heads.kv_count) * heads.width, bound)
        weights = self.copies.of_array(norm.affine) if norm else None
        epsilon = norm.epsilon if norm else 0.0
        row_kernels.rotate(
            self.runtime, qkv.scaled, heads, self.copies.of_array(table),
            self.copies.of_array(rows), weights, epsilon, out.scaled,
        )  # fmt: skip
        return replace(qkv, rotated=out)

    def attend(
        self, qkv: DeviceRows, source: Matrix, heads: Heads, batch: Batch, wanted_only: bool
    ) -> DeviceRows:
        spans = batch.spans if wanted_only else batch.whole_spans
        rows = int(batch.bounds[-1, 1]) if wanted_only else len(qkv.values)
        width = heads.count * heads.width
        dtype = qkv.values.dtype
        allocate = self.runtime.empty if width == padded(width) else self.runtime.zeros
        out = allocate((rows, padded(width)), dtype)

        key = (id(spans), heads.width, dtype)
        if key not in self._plans:
            self._plans[key] = attention.plan_tiles(self.runtime, spans, heads.width, dtype)
        qk = qkv.rotated or qkv
        bias = self.copies.of_optional(heads.bias)
        sinks = self.copies.of_optional(heads.sinks)
        for plan in self._plans[key]:
            attention.attend(self.runtime, plan, qk.scaled, qkv.values, heads, bias, sinks, out)
        return DeviceRows(out, qkv.bound)  # a mix of values has their bound

    def experts(self, x: DeviceRows, mixture: Mixture, add_to: DeviceRows) -> DeviceRows:
        count = len(mixture.experts)
        logits = self.linear(x, mixture.router).values
        picks = pick_experts(self.runtime, logits, count, mixture.used, mixture.renormalize)

        # Sort the pairs of a token and an expert, so that each expert reads consecutive rows.
        picked = self.runtime.download(picks.experts).ravel().astype(np.int16)
        order = np.argsort(picked, kind="stable")
        starts = offsets_of(np.bincount(picked, minlength=count)).tolist()
        inputs = self.take(x, order // mixture.used)
        results = self.runtime.empty((len(order), add_to.values.shape[1]), np.float32)
        for index, expert in enumerate(mixture.experts):
            rows = slice(starts[index], starts[index + 1])
            if rows.stop > rows.start:
                own_inputs = replace(inputs, values=inputs.values[rows])
                hidden = self.linear(own_inputs, expert.up, expert.activation)
                self._multiply(hidden, expert.down, Scaled(results[rows]))

        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order))
        bias = None
        if mixture.bias:
            bias = self.lookup([mixture.bias], [np.zeros(1, np.int64)]).values
        places_on_gpu = self.runtime.upload(places)
        return DeviceRows(
            mix_experts(self.runtime, results, places_on_gpu, picks, bias, add_to.scaled)
        )

    def add(self, residual: DeviceRows, x: DeviceRows) -> DeviceRows:
        return DeviceRows(row_kernels.add(self.runtime, x.scaled, residual.scaled))

    def take(self, x: DeviceRows, rows: np.ndarray) -> DeviceRows:
        taken = row_kernels.take(self.runtime, x.values, self.copies.of_array(rows))
        return replace(x, values=taken)

    def copy(self, x: DeviceRows) -> DeviceRows:
        return x  # nothing ever changes it

    def pool(self, x: DeviceRows, batch: Batch, largest: bool) -> DeviceRows:
        return DeviceRows(self._reduce(x, batch, "max" if largest else "mean"))

    def _reduce(self, x: DeviceRows, batch: Batch, reduction: str) -> Array:
        bounds = self.copies.of_array(batch.bounds)
        return row_kernels.reduce_rows(self.runtime, x.scaled, bounds, reduction)

    def to_host(self, x: DeviceRows, width: int) -> np.ndarray:
        floats = row_kernels.to_float32(self.runtime, x.scaled)
        return np.ascontiguousarray(self.runtime.download(floats)[:, :width])

    def mean_squares(self, x: DeviceRows, batch: Batch) -> np.ndarray:
        by_column = self.runtime.download(self._reduce(x, batch, "mean square"))
        return by_column.sum(axis=1, dtype=np.float64)

    def nll(self, hidden: DeviceRows, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        return vocabulary.nll(self._logits(hidden, head, targets))

    def top_tokens(self, hidden: DeviceRows, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        return vocabulary.top_tokens(self._logits(hidden, head, targets))

    def compare_logits(
        self, hidden: Sequence[DeviceRows], heads: Sequence[LanguageHead], targets: np.ndarray
    ) -> np.ndarray:
        models = [self._logits(x, head, targets) for x, head in zip(hidden, heads, strict=True)]
        return vocabulary.compare(models)

    def _logits(
        self, hidden: DeviceRows, head: LanguageHead, targets: np.ndarray
    ) -> vocabulary.Logits:
        packed = self.packed[head.matrix]
        operand = self.operand(hidden, packed)
        targets_on_gpu = self.copies.of_array(targets)
        return vocabulary.Logits(self.runtime, operand, packed, head.softcap, targets_on_gpu)
