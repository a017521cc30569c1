"""Rotary position embeddings and their scalings, as tables of cosines and sines."""

import math

import numpy as np

from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import padded
from tokenmill.core.models.weights import Weights
from tokenmill.core.shapes import HEAD_UNIT
from tokenmill.errors import RequestError


class Rope:
    def __init__(self, w: Weights, head: int, base: float, scaled: bool, adjacent: bool) -> None:
        turned = w.count("rope.dimension_count", head, limit=head)
        if turned % 2 or base <= 1:
            raise RequestError("The model's RoPE settings are impossible; convert it again.")
        self.width, pairs = padded(head, HEAD_UNIT), turned // 2
        # Float32, as the original models compute their angles.
        speeds = 1 / (base ** (np.arange(0, turned, 2) / turned)).astype(np.float32)
        self.amplitude, self.short_limit = 1.0, math.inf
        self.speeds = self._scale(w, speeds, base) if scaled else [speeds]
        self._turns = np.empty((0, self.width), np.float32)

        # The head's channel in each slot of the padded head, where pairs lie half a head apart.
        self.slots, half = np.full(self.width, -1), self.width // 2
        channels = np.arange(turned)
        self.slots[:pairs] = channels[::2] if adjacent else channels[:pairs]
        self.slots[half : half + pairs] = channels[1::2] if adjacent else channels[pairs:]
        self.slots[np.flatnonzero(self.slots < 0)[: head - turned]] = np.arange(turned, head)

    def _scale(self, w: Weights, speeds: np.ndarray, base: float) -> list[np.ndarray]:
        """The angular speeds: one set, or LongRoPE's sets for short and for long sequences."""
        kind = w.setting("rope.scaling.type", str, "linear")
        factor = (
            w.setting("rope.scaling.factor", float, w.setting("rope.scale_linear", float, 1)) or 1
        )
        original = w.count("rope.scaling.original_context_length", w.count("context_length"))
        self.amplitude = w.setting("rope.scaling.attn_factor", float, 1.0)
        if w.has("rope_factors_long"):
            self.short_limit = original
            names = ("rope_factors_short.weight", "rope_factors_long.weight")
            return [speeds / w.floats(name, len(speeds)) for name in names]
        if w.has("rope_freqs"):
            speeds = speeds / w.floats("rope_freqs.weight", len(speeds))
        if kind in ("none", "linear") and factor > 0:
            return [speeds if kind == "none" else speeds / np.float32(factor)]
        fast = w.setting("rope.scaling.yarn_beta_fast", float, 32) or 32
        slow = w.setting("rope.scaling.yarn_beta_slow", float, 1) or 1
        if kind != "yarn" or min(factor, fast, slow) < 0:
            raise RequestError(
                f"RoPE scaling of type {kind} and factor {factor} is not implemented."
            )
        low, high = (
            len(speeds) * math.log(original / (2 * math.pi * turns)) / math.log(base)
            for turns in (fast, slow)
        )
        # Older gpt-oss files lack the key, and the original does not round.
        if w.setting("rope.scaling.yarn_truncate", bool, w.architecture != "gpt-oss"):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(speeds) - 1)
        slowed = np.clip((np.arange(len(speeds)) - low) / max(high - low, 1e-3), 0, 1)
        usual = 1 + 0.1 * math.log(max(factor, 1))
        self.amplitude *= w.setting("rope.scaling.yarn_attn_factor", float, usual)
        return [(speeds * (1 - slowed + slowed / factor)).astype(np.float32)]

    def turns(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """A table [row, (cosines, sines)] that grows with need, and each token's row in it."""
        table, sets = self._turns, len(self.speeds)
        if len(table) < batch.longest * sets:
            positions = np.arange(padded(batch.longest, 512), dtype=np.float32)
            angles = (positions[:, None, None] * np.array(self.speeds)).astype(np.float64)
            angles = angles.reshape(-1, angles.shape[2])
            table = np.zeros((len(angles), 2, self.width // 2), np.float32)
            table[:, 0] = 1
            table[:, 0, : angles.shape[1]] = self.amplitude * np.cos(angles)
            table[:, 1, : angles.shape[1]] = self.amplitude * np.sin(angles)
            table = self._turns = table.reshape(len(angles), self.width)
        if sets == 1:
            return table, batch.positions
        return table, 2 * batch.positions + (batch.lengths > self.short_limit).repeat(batch.lengths)
