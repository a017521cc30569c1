"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, and LongRoPE for long contexts."""

from tokenmill.core.models.conversion.base import DECODER_FIXED, Settings
from tokenmill.core.models.conversion.config import Config, first_given, sizes
from tokenmill.core.models.conversion.rotary import RopeConversion
from tokenmill.core.models.llama import LLAMA_DEFAULTS, Llama


class Phi3(Llama):
    adjacent_rope = False
    fused_gate = True


class Phi3Conversion(RopeConversion):
    architecture = "phi3"
    defaults = {
        **LLAMA_DEFAULTS,
        **sizes(width=3072, layers=32, heads=32, feed_forward=8192, positions=4096),
        "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": None,
        "sliding_window": None,
    }
    fixed = DECODER_FIXED
    # transformers took this code in. Phi-4-mini also names a repository that holds its tokenizer.
    own_code = (
        r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3"
        r"(Config|Model|For(CausalLM|SequenceClassification|TokenClassification))|Xenova/gpt-4o"
    )
    always_stores_original_context = True
    tokenizer_class = "TokenizersBackend"

    def window_settings(self) -> Settings:
        """As in llama.cpp's files, the key is always there, and 0 means no window."""
        return {"attention.sliding_window": 0} | super().window_settings()

    def rotary_fraction(self, rope: Config) -> float:
        key = "partial_rotary_factor"
        return first_given(rope.get(key), self.config[key], 1)

    def rope_type(self, rope: Config) -> str:
        rope_type = super().rope_type(rope)
        if rope_type in ("su", "yarn"):  # its older names
            return "longrope"
        return rope_type


ARCHITECTURES = {"phi3": Phi3}
MODEL_TYPES = {"phi3": Phi3Conversion}
