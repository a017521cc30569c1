"""Round a matrix's weights to bytes so that their errors cancel on inputs like the samples."""

import numpy as np

from tokenmill.core.backends.cpu.kernels import gptq as compensation
from tokenmill.core.backends.cpu.kernels import quantize
from tokenmill.core.backends.cpu.kernels.memory import NARROW_STEPS
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.shapes import BLOCK

# Of a channel's mean square. It stands for all the inputs that the samples do not resemble.
_DAMPING = 0.15


class Compensation:
    def __init__(self, inputs: np.ndarray, channels: np.ndarray, scratch: Scratch) -> None:
        """`inputs` [token, width] are samples, and `channels` their gain and shift."""
        tokens, width = inputs.shape
        self._scratch = scratch
        self._narrow_units = np.resize(NARROW_STEPS, width).astype(np.float32)
        # Coarse weights go last. They are then rounded first, and fine ones take up their errors.
        self._order = np.argsort(self._narrow_units, kind="stable")

        rotated, terms = inputs.copy(), np.zeros((1, tokens), np.float32)
        quantize.rotate_rows(rotated, channels, terms)
        steps = terms[quantize.STEP]
        rotated /= np.maximum(steps, np.median(steps))[:, None]  # no huge token decides all
        damping = _DAMPING * tokens * (np.square(rotated).mean(dtype=np.float64) + 1e-6)

        samples = scratch.get("samples", width // BLOCK, tokens * BLOCK).reshape(-1, tokens, BLOCK)
        samples[:] = rotated.take(self._order, axis=1).reshape(tokens, -1, BLOCK).swapaxes(0, 1)
        factor = scratch.get("factor", width // BLOCK, width * BLOCK).reshape(-1, width, BLOCK)
        factor[:] = 0
        compensation.factor_moments(samples, damping, factor)
        self._shares = factor.swapaxes(0, 1).copy().reshape(width, width)
        self._shares /= self._shares.diagonal().copy()[:, None]

    def round_rows(
        self, weights: np.ndarray, channels: np.ndarray, codes: np.ndarray, terms: np.ndarray
    ) -> None:
        """As the kernel of this name, but it overwrites `weights`."""
        (outputs, width), get = weights.shape, self._scratch.get
        quantize.rotate_rows(weights, channels, terms)
        weights /= terms[quantize.STEP, :, None]
        columns = weights.reshape(-1, BLOCK, width).swapaxes(1, 2)  # [block, input, output]
        ordered = get("ordered", outputs, width).reshape(columns.shape)
        ordered[:] = columns[:, self._order]
        units = (
            self._narrow_units[self._order]
            if codes.dtype == np.int8
            else np.ones(width, np.float32)
        )
        compensation.round_compensated(ordered, self._shares, units, get("errors", width, BLOCK))
        columns[:, self._order] = ordered
        quantize.store_rows(weights, codes)
