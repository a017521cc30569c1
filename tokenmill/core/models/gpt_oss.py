"""gpt-oss: Llama with attention sinks, a window in alternate layers, and clamped experts."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from tokenmill.core.models import blocks
from tokenmill.core.models.blocks import Attention, Experts, Layer
from tokenmill.core.models.conversion.base import DECODER_FIXED, Settings
from tokenmill.core.models.conversion.config import Config, sizes
from tokenmill.core.models.conversion.rotary import RopeConversion
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    planned,
    unimplemented_tensor,
)
from tokenmill.core.models.llama import LLAMA_DEFAULTS, Llama
from tokenmill.core.models.weights import Weights


class GptOss(Llama):
    def build(self, w: Weights) -> None:
        # The original does not round YaRN's range, and older files do not say so.
        rope = blocks.rope(w, base=150_000, yarn_truncate=False)
        self.layers = []
        for index, window in enumerate(blocks.windows(w, period=2)):
            name = f"blk.{index}"
            layer = Layer(
                attention=Attention(w, index, self.causal, rope=rope, window=window, sinks=True),
                attention_norm=w.rms_norm(f"{name}.attn_norm"),
                feed_forward=Experts(w, name, "clamped_silu", renormalize=True),
                feed_forward_norm=w.rms_norm(f"{name}.post_attention_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("output_norm")


_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_EXPERTS = (
    r"(model\.)?layers\.(?P<layer>\d+)\.mlp\.experts"
    r"\.(?P<projection>gate_up|down)_proj(?P<part>_bias|_blocks|_scales)?"
)
# The GGUF's matrices in each projection, and their rows in it. Gates and values alternate.
_EXPERT_ROWS = {
    "gate_up": {"ffn_gate_exps": slice(0, None, 2), "ffn_up_exps": slice(1, None, 2)},
    "down": {"ffn_down_exps": slice(None)},
}
_MXFP4_BLOCK_BYTES = 17  # a scale, and 32 weights of 4 bits


class GptOssConversion(RopeConversion):
    architecture = "gpt-oss"
    defaults = {
        **LLAMA_DEFAULTS,
        **sizes(width=2880, layers=36, heads=64, feed_forward=2880, positions=131072),
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150e3,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "attention_bias": True,
    }
    fixed = DECODER_FIXED | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    aliases = {"num_experts": "num_local_experts"}

    def activation(self) -> None:
        """Its experts have their own, whatever `hidden_act` says."""

    def layer_settings(self) -> Settings:
        settings = super().layer_settings()
        settings["expert_feed_forward_length"] = self.settings["feed_forward_length"]
        return settings

    def rope_parameters(self, layer_type: str) -> Config:
        if self.config["rope_scaling"] or self.config["rope_parameters"]:
            return super().rope_parameters(layer_type)
        return _DEFAULT_ROPE

    def convert_experts(
        self, name: str, stored: Mapping[str, StoredTensor]
    ) -> Iterator[PlannedTensor]:
        match = re.fullmatch(_EXPERTS, name)
        if not match:
            raise unimplemented_tensor(name)
        values, dtype = stored[name]
        for matrix, rows in _EXPERT_ROWS[match["projection"]].items():
            target = f"blk.{match['layer']}.{matrix}"
            if match["part"] is None:  # floats, as [expert, input, output]
                yield planned(f"{target}.weight", values.swapaxes(1, 2)[:, rows], dtype)
            elif match["part"] == "_bias":
                yield planned(f"{target}.bias", values[:, rows], dtype)
            elif match["part"] == "_blocks":  # which take their `_scales` with them
                scales = stored[name.replace("_blocks", "_scales")].values
                yield _mxfp4(f"{target}.weight", values[:, rows], scales[:, rows])


def _mxfp4(name: str, blocks: np.ndarray, scales: np.ndarray) -> PlannedTensor:
    """A byte of the original holds weights 2j and 2j + 1. A GGUF's holds j and j + 16."""
    experts, outputs, blocks_per_row = scales.shape
    shape = (experts, outputs, blocks_per_row * _MXFP4_BLOCK_BYTES)

    def read() -> np.ndarray:
        codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
        packed = codes[..., :16] | (codes[..., 16:] << 4)
        return np.concatenate([scales[..., None], packed], axis=-1).reshape(shape)

    return PlannedTensor(name, shape, "MXFP4", read)


ARCHITECTURES = {"gpt-oss": GptOss}
MODEL_TYPES = {"gpt_oss": GptOssConversion}
