"""Conversions for architectures with rotary position embeddings (RoPE), and their scalings."""

import math

import numpy as np

from tokenmill.core.models.conversion.base import Conversion, Settings
from tokenmill.core.models.conversion.config import Config, first_given, unimplemented_setting
from tokenmill.core.models.conversion.tensors import planned
from tokenmill.errors import RequestError

# These belong in the `defaults` of each.
ROPE_DEFAULTS: Config = {
    "rope_parameters": None,
    "rope_scaling": None,  # the older name
    "original_max_position_embeddings": None,
    "head_dim": None,
}
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}


class RopeConversion(Conversion):
    """Every layer has the same RoPE."""

    always_stores_original_context = False

    def position_settings(self) -> Settings:
        settings = self.local_rope_settings()
        rope = self.rope_parameters("full_attention")
        base = float(first_given(rope.get("rope_theta"), self.rope_base()))
        dimensions = int(self.head_size * self.rotary_fraction(rope))
        settings["rope.freq_base"] = base
        settings["rope.dimension_count"] = dimensions
        return settings | self._scaling_settings(rope, base, dimensions)

    def rope_parameters(self, layer_type: str) -> Config:
        parameters = self.config["rope_scaling"] or self.config["rope_parameters"] or {}
        return _without_nulls(parameters.get(layer_type) or parameters)

    def rope_base(self) -> float | None:
        """Where the parameters give none."""
        return self.config["rope_theta"]

    def rotary_fraction(self, rope: Config) -> float:
        """Most architectures rotate the whole head, whatever `partial_rotary_factor` says."""
        return 1

    def rope_type(self, rope: Config) -> str:
        return first_given(rope.get("rope_type"), rope.get("type"), "default")

    def local_rope_settings(self) -> Settings:
        """Those of the sliding-window layers."""
        if self.rope_parameters("sliding_attention") != self.rope_parameters("full_attention"):
            given = self.config["rope_parameters"]
            raise unimplemented_setting("config.json", "rope_parameters", given)
        return {}

    def _scaling_settings(self, rope: Config, base: float, dimensions: int) -> Settings:
        rope_type = self.rope_type(rope)
        context = self.settings["context_length"]
        original_context = (
            self.config["original_max_position_embeddings"]
            or rope.get("original_max_position_embeddings")
            or context
        )
        factor = float(rope.get("factor", context / original_context))

        settings: Settings = {}
        if rope_type in ("longrope", "linear", "yarn") or self.always_stores_original_context:
            settings["rope.scaling.original_context_length"] = original_context
        if rope_type in ("default", "dynamic"):  # dynamic scaling starts past the context length
            return settings
        if rope_type == "llama3":
            divisors = _llama3_divisors(rope, base, dimensions, original_context, factor)
            self._add_tensor("rope_freqs.weight", divisors)
            return settings
        if rope_type == "longrope":
            self._add_tensor("rope_factors_long.weight", np.array(rope["long_factor"]))
            self._add_tensor("rope_factors_short.weight", np.array(rope["short_factor"]))
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_context))
            settings["rope.scaling.attn_factor"] = float(rope.get("attention_factor", usual))
            return settings
        if rope_type not in ("linear", "yarn") or rope.get("mscale_all_dim"):
            raise RequestError(f"The model's RoPE scaling, {rope_type}, is not implemented.")
        settings["rope.scaling.type"] = rope_type
        settings["rope.scaling.factor"] = factor
        if rope_type == "yarn":
            settings |= _yarn_settings(rope)
        return settings

    def _add_tensor(self, name: str, values: np.ndarray) -> None:
        self.computed_tensors.append(planned(name, values.astype(np.float32)))


class LocalRopeConversion(RopeConversion):
    """Sliding-window layers have a RoPE of their own, whose default base is `local_rope_theta`."""

    scaled_layer_types: tuple[str, ...] = ("full_attention",)  # where `rope_scaling` applies

    def rope_parameters(self, layer_type: str) -> Config:
        by_layer_type = self.config["rope_parameters"] or {}
        parameters = by_layer_type.get(layer_type) or {}
        if layer_type in self.scaled_layer_types:
            parameters = parameters | (self.config["rope_scaling"] or {})
        return _without_nulls(parameters)

    def local_rope_settings(self) -> Settings:
        rope = self.rope_parameters("sliding_attention")
        if self.rope_type(rope) != "default":
            raise RequestError("RoPE scaling in sliding-window layers is not implemented.")
        base = rope.get("rope_theta", self.config["local_rope_theta"])
        return {"rope.freq_base_swa": float(base)}


def _without_nulls(parameters: Config) -> Config:
    return {key: value for key, value in parameters.items() if value is not None}


def _llama3_divisors(
    rope: Config, base: float, dimensions: int, original_context: int, factor: float
) -> np.ndarray:
    """For each frequency: 1 for the high ones, `factor` for the low ones, and a ramp between."""
    wavelengths = 2 * math.pi * base ** (np.arange(0, dimensions, 2) / dimensions)
    turns = original_context / wavelengths
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (unscaled + (1 - unscaled) / factor)


def _yarn_settings(rope: Config) -> Settings:
    settings: Settings = {"rope.scaling.yarn_truncate": bool(rope.get("truncate", True))}
    for name, key in _YARN_KEYS.items():
        if name in rope:
            settings[key] = float(rope[name])
    return settings
