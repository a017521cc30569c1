"""GPTQ: quantize weights to bytes so that their errors cancel on inputs like the samples."""

import numpy as np

from tokenmill.core.backends.cpu.kernels import gptq as gptq_kernels
from tokenmill.core.backends.cpu.kernels import quantize
from tokenmill.core.backends.cpu.kernels.formats import NARROW_UNITS
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.shapes import BLOCK

# Of a channel's mean square. It stands for all the inputs that the samples do not resemble.
_DAMPING = 0.15


class Gptq:
    def __init__(self, inputs: np.ndarray, channels: np.ndarray, scratch: Scratch) -> None:
        """`inputs` [token, width] are samples, and `channels` their gain and shift."""
        tokens, width = inputs.shape
        blocks = width // BLOCK
        self._scratch = scratch
        self._narrow_units = np.resize(NARROW_UNITS, width).astype(np.float32)
        # Coarse weights go last. They are then rounded first, and fine ones take up their errors.
        self._order = np.argsort(self._narrow_units, kind="stable")

        rotated = inputs.copy()
        terms = np.zeros((1, tokens), np.float32)
        quantize.hadamard_rows(rotated, channels, terms)
        scales = terms[quantize.SCALE]
        rotated /= np.maximum(scales, np.median(scales))[:, None]  # no huge token decides all
        damping = _DAMPING * tokens * (np.square(rotated).mean(dtype=np.float64) + 1e-6)

        ordered = rotated.take(self._order, axis=1)
        samples = scratch.get("samples", blocks, tokens * BLOCK).reshape(blocks, tokens, BLOCK)
        samples[:] = ordered.reshape(tokens, blocks, BLOCK).swapaxes(0, 1)
        factor = scratch.get("factor", blocks, width * BLOCK).reshape(blocks, width, BLOCK)
        factor[:] = 0
        gptq_kernels.factor_moments(samples, damping, factor)
        # [input, input]: how much of one weight's error each other weight takes up.
        self._feedback = factor.swapaxes(0, 1).copy().reshape(width, width)
        self._feedback /= self._feedback.diagonal().copy()[:, None]

    def quantize_rows(
        self, weights: np.ndarray, channels: np.ndarray, codes: np.ndarray, terms: np.ndarray
    ) -> None:
        """As the kernel that rounds to nearest, but it overwrites `weights`."""
        outputs, width = weights.shape
        quantize.hadamard_rows(weights, channels, terms)
        weights /= terms[quantize.SCALE, :, None]
        columns = weights.reshape(-1, BLOCK, width).swapaxes(1, 2)  # [block, input, output]
        ordered = self._scratch.get("ordered", outputs, width).reshape(columns.shape)
        ordered[:] = columns[:, self._order]
        is_narrow = codes.dtype == np.int8
        units = self._narrow_units[self._order] if is_narrow else np.ones(width, np.float32)
        errors = self._scratch.get("errors", width, BLOCK)
        gptq_kernels.quantize_weights(ordered, self._feedback, units, errors)
        columns[:, self._order] = ordered
        quantize.store_rows(weights, codes)
