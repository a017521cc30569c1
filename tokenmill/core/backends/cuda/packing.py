"""Turn a matrix's GGUF tensors into the panels that the product kernel reads, on the GPU.

A matrix that is not resident stays as its file has it, and is packed again for every batch, by the
same kernels and so to the same bits.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.core.backends.calibration import Conditioning, mean_row
from tokenmill.core.backends.cuda import half
from tokenmill.core.backends.cuda.kernels import rows as row_kernels
from tokenmill.core.backends.cuda.kernels.common import Scaled
from tokenmill.core.backends.cuda.kernels.dequantize import unpack_rows
from tokenmill.core.backends.cuda.kernels.linear import Operand, Panel
from tokenmill.core.backends.cuda.kernels.quantize import quantize_rows
from tokenmill.core.backends.cuda.memory import Copies
from tokenmill.core.backends.cuda.runtime import Array
from tokenmill.core.models.parts import Matrix, Norm
from tokenmill.core.models.weights import not_finite
from tokenmill.core.shapes import BLOCK

Format = type[np.float32] | type[np.float16] | type[np.int8]
PANEL_OUTPUTS = 4096


class MatrixSource:
    """A matrix as floats, whatever its format will be."""

    def __init__(self, matrix: Matrix, copies: Copies) -> None:
        self.matrix = matrix
        self.copies = copies
        order = np.arange(len(matrix.rows))
        if matrix.gated:  # the kernel wants each gate just before its value
            order = order.reshape(-1, 2, BLOCK // 2).swapaxes(1, 2).ravel()
        self.bias = matrix.bias[order].astype(np.float32)
        self._sources = matrix.rows_by_tensor(matrix.rows[order])
        self._has_padding = bool((matrix.rows < 0).any())
        self._bounds: dict[Norm, float] = {}
        # Zero times NaN or infinity is NaN.
        if not np.isfinite(self.applied_to(np.zeros(matrix.inputs))).all():
            raise not_finite(" or ".join(tensor.name for tensor in matrix.tensors))

    def slices(self) -> Iterator[tuple[slice, Array]]:
        """The outputs of each panel, and their weights as float32 [output, input]."""
        runtime = self.copies.runtime
        columns = self.copies.of_optional(self.matrix.columns)
        allocate = runtime.zeros if self._has_padding else runtime.empty
        for first in range(0, len(self.bias), PANEL_OUTPUTS):
            outputs = slice(first, min(first + PANEL_OUTPUTS, len(self.bias)))
            weights = allocate((outputs.stop - first, self.matrix.inputs), np.float32)
            for tensor, sources in zip(self.matrix.tensors, self._sources, strict=True):
                raw = self.copies.of_tensor(tensor)
                unpack_rows(runtime, raw, self.copies.of_array(sources)[outputs], weights, columns)
            yield outputs, weights

    def _measure(self, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each output's length of weights times channels[0], and its result on channels[1]."""
        runtime = self.copies.runtime
        on_gpu = runtime.upload(channels)
        measures = []
        for _, weights in self.slices():
            measures.append(runtime.download(row_kernels.measure_rows(runtime, weights, on_gpu)))
        lengths, products = np.hstack(measures)
        return lengths, products + self.bias

    def applied_to(self, x: np.ndarray) -> np.ndarray:
        """Its product with one row, plus its bias."""
        return self._measure(np.array([x, x], np.float32))[1]

    def bound_after(self, norm: Norm) -> float:
        """On the size of its results, where its input is that norm's result."""
        if norm not in self._bounds:
            lengths, offsets = self._measure(norm.affine)
            self._bounds[norm] = half.product_bound(norm, lengths, offsets, self.matrix.gated)
        return self._bounds[norm]


class PackedMatrix:
    def __init__(
        self, source: MatrixSource, format: Format, conditioning: Conditioning | None = None
    ) -> None:
        self.source = source
        self.matrix = source.matrix
        self.format = format
        self.nbytes = self.matrix.size * np.dtype(format).itemsize
        self._runtime = source.copies.runtime
        self._resident: list[Panel] | None = None

        # Channels are [(gain, shift), input].
        self.input_channels: Array | None = None
        bias = source.bias
        common_row = mean_row(self.matrix)
        weight_gain = np.ones(self.matrix.inputs, np.float32)
        if conditioning:
            mean, gain = conditioning
            self.input_channels = self._runtime.upload(np.array([gain, -mean * gain], np.float32))
            # The unnormalised Hadamard transform of both sides multiplies a product by 64.
            weight_gain = 1 / (gain * BLOCK)
            bias = source.applied_to(mean) - common_row @ mean
        channels = np.array([weight_gain, -common_row * weight_gain], np.float32)
        self._weight_channels = self._runtime.upload(channels)
        self._bias = self._runtime.upload(bias)

    def reside(self) -> None:
        self._resident = list(self._pack())

    def evict(self) -> None:
        self._resident = None

    def panels(self) -> Iterable[Panel]:
        return self._resident or self._pack()

    def _pack(self) -> Iterator[Panel]:
        for outputs, weights in self.source.slices():
            rounded = Operand(weights)
            if self.format is not np.float32:
                channels = self._weight_channels
                rounded = quantize_rows(self._runtime, Scaled(weights), channels, self.format)
            yield Panel(outputs.start, rounded.codes, rounded.row_scales, self._bias[outputs])
