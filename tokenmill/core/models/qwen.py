"""Qwen2 and Qwen3: Llama with biases in attention, or with a norm on queries and keys."""

from tokenmill.core.models import qwen3_reranker
from tokenmill.core.models.conversion.base import DECODER_FIXED
from tokenmill.core.models.conversion.config import sizes
from tokenmill.core.models.conversion.rotary import RopeConversion
from tokenmill.core.models.llama import LLAMA_DEFAULTS, Llama


class Qwen2(Llama):
    adjacent_rope = False


class Qwen3(Qwen2):
    head_norms = True


class Qwen2Conversion(RopeConversion):
    architecture = "qwen2"
    defaults = {
        **LLAMA_DEFAULTS,
        **sizes(width=4096, layers=32, heads=32, feed_forward=22016, positions=32768),
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }
    fixed = DECODER_FIXED
    tokenizer_class = "Qwen2Tokenizer"
    overrides_tokenizer_class = True

    def sliding_window(self) -> int | None:
        if not self.config["use_sliding_window"]:
            return None
        return super().sliding_window()

    def sliding_window_pattern(self) -> list[bool]:
        first_sliding = self.config["max_window_layers"]
        return [layer >= first_sliding for layer in range(self.settings["block_count"])]


class Qwen3Conversion(Qwen2Conversion):
    architecture = "qwen3"
    defaults = Qwen2Conversion.defaults | {"head_dim": 128, "attention_bias": False}
    overrides_tokenizer_class = False
    reranker = qwen3_reranker.PUBLISHED


ARCHITECTURES = {"qwen2": Qwen2, "qwen3": Qwen3}
MODEL_TYPES = {"qwen2": Qwen2Conversion, "qwen3": Qwen3Conversion}
