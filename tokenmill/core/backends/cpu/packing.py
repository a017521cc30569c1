"""Turn a model's matrices into the panels that the product kernel reads.

Weights that are not resident stay in their GGUF and are packed a slice at a time for every batch,
by the same code and so to the same bits.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokenmill.core.backends.calibration import Conditioning, mean_row
from tokenmill.core.backends.cpu.kernels import dequantize, linear, quantize
from tokenmill.core.backends.cpu.kernels.elementary import IDENTITY
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.parts import Matrix, padded
from tokenmill.core.models.weights import not_finite
from tokenmill.core.shapes import BLOCK

Format = type[np.float32] | type[np.int16] | type[np.uint8] | type[np.int8]  # int8 is narrow
Quantized = tuple[np.ndarray, np.ndarray]  # codes, and each row's terms
# From floats and their channels' gain and shift, it fills in codes and terms.
Quantizer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]
_SLICE_WEIGHTS = 1 << 16  # packed at a time: the floats and codes fit the level 2 cache
_NO_CHANNELS = np.zeros((2, 0), np.float32)


class Panels(NamedTuple):
    """Packed outputs of a matrix, from output `first`."""

    first: int
    words: np.ndarray  # int32 [block, word]
    terms: np.ndarray  # float32 [block, (scale, offset, bias), 64]


class Products(NamedTuple):
    """A matrix's products with every row of some tables. See `input_embedding.py`."""

    starts: np.ndarray  # [table, 1]: where its rows begin
    codes: np.ndarray  # int16 [row, output]
    affine: np.ndarray  # float32 [(scale, bias), output]


def read_rows(tensor: Tensor, sources: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[places] = those rows of the tensor as floats, padded with zeros."""
    width = tensor.shape[-1]
    if tensor.type in dequantize.TYPES and width % dequantize.UNIT == 0:
        dequantize.unpack_rows(tensor.data, int(tensor.type), width, sources, places, out)
    else:
        out[places, :width] = tensor.floats(sources)
    if width < out.shape[1]:
        out[places, width:] = 0


def read_weights(matrix: Matrix, rows: np.ndarray, scratch: Scratch) -> np.ndarray:
    """The given entries of `matrix.rows`, as floats [outputs, inputs]."""
    width = matrix.tensors[0].shape[-1]
    if matrix.columns is not None:
        width += 1  # a column of zeros, for the index -1
    out = scratch.get("weights", len(rows), padded(width))
    out[rows < 0] = 0
    for tensor, sources in zip(matrix.tensors, matrix.rows_by_tensor(rows), strict=True):
        places = (sources >= 0).nonzero()[0]
        if len(places):
            read_rows(tensor, sources[places], places, out)
    return out if matrix.columns is None else np.ascontiguousarray(out[:, matrix.columns])


class PackedMatrix:
    def __init__(self, matrix: Matrix, format: Format, conditioning: Conditioning | None) -> None:
        self.matrix = matrix
        self.format = format
        self.inputs = matrix.inputs
        self.size = matrix.size
        self.blocks = len(matrix.rows) // BLOCK
        self.words = BLOCK * self.inputs * np.dtype(format).itemsize // 4  # in one block
        self.resident: Panels | None = None
        self.products: Products | None = None  # they stand in for the panels
        self.wide = self  # for narrow codes, the same matrix with all 8 bits
        self.input_channels = _NO_CHANNELS
        self._weight_channels = _NO_CHANNELS
        self._mean_input = np.zeros(self.inputs, np.float32)
        if conditioning:
            self._mean_input = conditioning.mean
            gain = conditioning.gain
            # The unnormalised Hadamard transform of both sides multiplies a product by 64.
            self.input_channels = np.array([gain, -self._mean_input * gain], np.float32)
            self._weight_channels = np.array([1 / (gain * BLOCK), 0 * gain], np.float32)

    @property
    def nbytes(self) -> int:
        return 4 * self.blocks * (self.words + 3 * BLOCK)

    def multiply(
        self, codes: np.ndarray, terms: np.ndarray, blocks: range, scratch: Scratch, sink: int,
        out: np.ndarray, activation: int = IDENTITY, softcap: float = 0.0,
    ) -> None:  # fmt: skip
        """Run the product kernel on quantized rows, for those blocks of outputs."""
        start = blocks.start
        stop = min(blocks.stop, self.blocks)
        slices: Iterable[Panels]
        if not self.resident:
            slices = self._slices(start, stop, scratch, quantize.quantize_rows)
        elif stop - start == self.blocks:
            slices = (self.resident,)
        else:
            _, words, column_terms = self.resident
            slices = (Panels(start * BLOCK, words[start:stop], column_terms[start:stop]),)
        for first, words, column_terms in slices:
            linear.multiply(
                codes, terms, words, column_terms, first, activation, softcap, self.matrix.width,
                sink, out,
            )  # fmt: skip

    @cached_property
    def _mean_row(self) -> np.ndarray:
        return mean_row(self.matrix)

    def _slices(
        self, start: int, stop: int, scratch: Scratch, quantizer: Quantizer
    ) -> Iterator[Panels]:
        count = max(1, _SLICE_WEIGHTS // (BLOCK * self.inputs))
        for block in range(start, stop, count):
            yield self._pack(block * BLOCK, min(block + count, stop) * BLOCK, scratch, quantizer)

    def _pack(self, first: int, last: int, scratch: Scratch, quantizer: Quantizer) -> Panels:
        matrix = self.matrix
        count = last - first
        weights = read_weights(matrix, matrix.rows[first:last], scratch)
        terms = np.zeros((3, count), np.float32)
        terms[quantize.BIAS] = matrix.bias[first:last]
        if matrix.logits or self.format().itemsize == 1:
            quantize.centre_rows(weights, self._mean_row, self._mean_input, terms)
        codes = scratch.get("weight codes", count, self.inputs, self.format)
        quantizer(weights, self._weight_channels, codes, terms)
        # A row's scale is finite only if all its weights are. Float32 has no scales.
        checked = weights if self.format is np.float32 else terms[quantize.SCALE]
        if not np.isfinite(checked).all():
            raise not_finite(" or ".join(tensor.name for tensor in matrix.tensors))
        words = scratch.get("panels", count // BLOCK, self.words, np.int32)
        quantize.arrange_panels(codes, terms, words)
        return Panels(first, words, terms.reshape(3, -1, BLOCK).swapaxes(0, 1).copy())

    def packed_bytes(self, quantizer: Quantizer = quantize.quantize_rows) -> Iterator[bytes]:
        """The contents of `reside_in`'s memory, piece by piece."""
        terms = []
        for panels in self._slices(0, self.blocks, Scratch(), quantizer):
            terms.append(panels.terms.tobytes())
            yield panels.words.tobytes()
        yield from terms

    def reside_in(self, memory: np.ndarray) -> None:
        words, terms = np.split(memory, [4 * self.blocks * self.words])
        self.resident = Panels(
            0,
            words.view(np.int32).reshape(self.blocks, -1),
            terms.view(np.float32).reshape(-1, 3, BLOCK),
        )
