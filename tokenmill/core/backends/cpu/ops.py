"""A model's operations, on the numba kernels. Activations are float32 arrays in reused buffers."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.core.backends.cpu import logits
from tokenmill.core.backends.cpu.kernels import attention, linear, quantize
from tokenmill.core.backends.cpu.kernels import rows as row_kernels
from tokenmill.core.backends.cpu.kernels.elementary import ACTIVATIONS, LOG2_E
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.packing import Format, PackedMatrix, Quantized, read_rows
from tokenmill.core.backends.cpu.scratch import Scratch, aligned_copy
from tokenmill.core.backends.cpu.team import Team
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
from tokenmill.core.shapes import BLOCK, HEAD_UNIT

# Kernels take an empty array in place of None.
_NO_ROWS = np.zeros((0, 0), np.float32)
_NO_VALUES = np.zeros(0, np.float32)


class CpuOps:
    def __init__(
        self,
        packed: Mapping[Matrix, PackedMatrix],
        attention_format: Format,
        team: Team | None = None,
    ) -> None:
        self.packed = packed
        self.attention_format = attention_format
        self.team = team or Team()
        self.scratch = self.team.scratch

    def lookup(
        self, tables: Sequence[Tensor], rows: Sequence[np.ndarray], scale: float = 1.0
    ) -> np.ndarray:
        x = self._read(tables[0], rows[0], "residual")
        for table, picks in zip(tables[1:], rows[1:], strict=True):
            x += self._read(table, picks, "product")
        if scale != 1:
            x *= scale
        return x

    def _read(self, table: Tensor, rows: np.ndarray, buffer: str) -> np.ndarray:
        out = self.scratch.get(buffer, len(rows), padded(table.shape[-1]))
        read_rows(table, rows, np.arange(len(rows)), out)
        return out

    def project_input(
        self, embedding: InputEmbedding, rows: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        x, scales = self._norm_and_scales(self.lookup(embedding.tables, rows), embedding.norm)
        stored = self.packed[embedding.matrix].products
        if stored is None:
            return x, self.linear(x, embedding.matrix)
        out = self.scratch.get("product", len(x), stored.codes.shape[1])
        row_kernels.add_rows(stored.codes, rows + stored.starts, scales, stored.affine, out)
        return x, out

    def quantize(self, x: np.ndarray, packed: PackedMatrix) -> Quantized:
        rows = len(x) + linear.SPARE_ROWS
        codes = self.scratch.get("codes", rows, packed.inputs, packed.format)
        terms = self.scratch.get("terms", 2, 1 << rows.bit_length())
        quantize.quantize_rows(x, packed.input_channels, codes, terms)
        return codes, terms

    def linear(
        self,
        x: np.ndarray,
        matrix: Matrix,
        activation: str = "identity",
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        packed = self.packed[matrix]
        function = ACTIVATIONS.index(activation)
        codes, terms = self.quantize(x, packed)  # so the result may overwrite x
        if add_to is not None:
            sink = linear.ADD
            out = add_to
        elif matrix.gated:
            sink = linear.GATE
            out = self.scratch.get("product", len(x), len(matrix.rows) // 2)
        else:
            sink = linear.STORE
            out = self.scratch.get("product", len(x), len(matrix.rows))

        def run(start: int, stop: int, scratch: Scratch) -> None:
            packed.multiply(codes, terms, range(start, stop), scratch, sink, out, function)

        self.team.split(packed.blocks, len(x) * packed.size, run)
        return out

    def norm(self, x: np.ndarray, norm: Norm) -> np.ndarray:
        return self._norm_and_scales(x, norm)[0]

    def _norm_and_scales(self, x: np.ndarray, norm: Norm) -> tuple[np.ndarray, np.ndarray]:
        """Also what each row was multiplied by."""
        out = self.scratch.get("normed", *x.shape)
        scales = self.scratch.get("scales", 1, len(x))
        row_kernels.normalize(x, norm.affine, norm.width, norm.epsilon, norm.centre, out, scales)
        return out, scales

    def rope(
        self, qkv: np.ndarray, heads: Heads, table: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> np.ndarray:
        weights = norm.affine if norm else _NO_ROWS
        epsilon = norm.epsilon if norm else 0.0
        rotated_heads = heads.count + heads.kv_count
        row_kernels.apply_rope(qkv, rotated_heads, rows, table, weights, heads.size, epsilon)
        return qkv

    def attend(
        self, qkv: np.ndarray, source: Matrix, heads: Heads, batch: Batch, wanted_only: bool
    ) -> np.ndarray:
        width = heads.count * heads.width
        out = self.scratch.get("attended", len(qkv), padded(width))
        if width % BLOCK:
            out[:, width:] = 0
        spans = batch.spans if wanted_only else batch.whole_spans
        bias = _position_bias(heads, batch.longest)
        sinks = _NO_VALUES if heads.sinks is None else heads.sinks * np.float32(LOG2_E)
        key_format = self._key_format(source, heads)
        key_blocks = batch.longest // attention.KEY_BLOCK + 1
        key_rows = key_blocks * attention.KEY_BLOCK
        # A tuple's length is part of its type, so the kernel is compiled for each head width.
        units = (0,) * (heads.width // HEAD_UNIT)

        def run(first: int, stop: int, scratch: Scratch) -> None:
            attention.attend(
                qkv, spans, heads.count, heads.kv_count, first, stop, units, heads.scale,
                heads.behind, heads.ahead, bias, sinks,
                scratch.get("keys", key_rows, heads.width, key_format),
                scratch.get("values", key_rows, heads.width, self.attention_format),
                scratch.get("key scales", key_blocks, heads.width + LANES),
                out,
            )  # fmt: skip

        self.team.split(heads.kv_count, 4 * len(qkv) * batch.longest * width, run)
        if wanted_only and batch.wanted is not None:
            return self._take(out, batch.wanted, "attended and wanted")
        return out

    def _key_format(self, source: Matrix, heads: Heads) -> Format:
        # An encoder's queries and keys from narrow codes have more error already than bytes add.
        # A decoder's keys have outliers: bytes add 0.1 to 0.4% to its perplexity.
        is_encoder = heads.ahead > 0 and heads.sinks is None
        if is_encoder and self.packed[source].format is np.int8:
            return np.uint8
        return self.attention_format

    def experts(self, x: np.ndarray, mixture: Mixture, add_to: np.ndarray) -> np.ndarray:
        chosen, weights = self._route(x, mixture)
        x = self._take(x, np.arange(len(x)), "routed")  # it may be `add_to`, which changes
        for index, expert in enumerate(mixture.experts):
            tokens, ranks = np.nonzero(chosen == index)
            if len(tokens):
                hidden = self.linear(self._take(x, tokens, "expert"), expert.up, expert.activation)
                result = self.linear(hidden, expert.down)
                add_to[tokens] += result * weights[tokens, ranks][:, None]
        if mixture.bias:
            add_to += self._read(mixture.bias, np.zeros(1, np.int64), "product")
        return add_to

    def _route(self, x: np.ndarray, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        """Each token's experts and their weights, both [token, rank]."""
        scores = self.linear(x, mixture.router)[:, : len(mixture.experts)].astype(np.float64)
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : mixture.used]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        chosen_odds = np.take_along_axis(odds, chosen, axis=1)
        counted = chosen_odds if mixture.renormalize else odds
        weights = chosen_odds / counted.sum(axis=1, keepdims=True)
        return chosen, weights.astype(np.float32)

    def add(self, residual: np.ndarray, x: np.ndarray) -> np.ndarray:
        residual += x
        return residual

    def take(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._take(x, rows, "taken")

    def _take(self, x: np.ndarray, rows: np.ndarray, buffer: str) -> np.ndarray:
        out = self.scratch.get(buffer, len(rows), x.shape[1])
        return x.take(rows, axis=0, out=out, mode="clip")  # other modes copy twice

    def copy(self, x: np.ndarray) -> np.ndarray:
        return aligned_copy(x)

    def pool(self, x: np.ndarray, batch: Batch, largest: bool) -> np.ndarray:
        out = self.scratch.get("pooled", len(batch.bounds), x.shape[1])
        row_kernels.reduce_rows(x, batch.bounds, largest, out)
        return out

    def to_host(self, x: np.ndarray, width: int) -> np.ndarray:
        return x[:, :width].copy()

    def mean_squares(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        out = np.empty(len(batch.bounds))
        row_kernels.mean_squares(x, batch.bounds, out)
        return out

    def nll(self, hidden: np.ndarray, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        return logits.nll(self.team, self._logits(hidden, head), targets)

    def top_tokens(self, hidden: np.ndarray, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        return logits.top_tokens(self.team, self._logits(hidden, head), targets)

    def compare_logits(
        self, hidden: Sequence[np.ndarray], heads: Sequence[LanguageHead], targets: np.ndarray
    ) -> np.ndarray:
        of_models = [self._logits(x, head) for x, head in zip(hidden, heads, strict=True)]
        return logits.compare(self.team, of_models, targets)

    def _logits(self, hidden: np.ndarray, head: LanguageHead) -> logits.Logits:
        packed = self.packed[head.matrix]
        codes, terms = self.quantize(hidden, packed)
        return logits.Logits(packed, head.softcap, codes.copy(), terms.copy())


def _position_bias(heads: Heads, longest: int) -> np.ndarray:
    """In powers of two, and wide enough for every distance that the kernel reads."""
    if heads.bias is None:
        return _NO_ROWS
    beyond = max(0, longest + LANES - heads.bias.shape[1] // 2)
    bias = np.pad(heads.bias * np.float32(LOG2_E), ((0, 0), (beyond, beyond)), "edge")
    return np.ascontiguousarray(bias)
