"""Gemma 3 and EmbeddingGemma: a norm on both sides of each block, five local layers in six."""

import math

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.conversion.base import (
    Settings,
)
from tokenmill.core.models.conversion.config import (
    Config,
    sizes,
)
from tokenmill.core.models.conversion.rotary import (
    ROPE_DEFAULTS,
    LocalRopeConversion,
)
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    planned,
)
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Gemma3(Transformer):
    decoder = True

    def build(self, w: Weights) -> None:
        self.softcap = float(w.setting("final_logit_softcapping", float, 0))
        global_rope = blocks.rope(w, base=1_000_000)
        local_rope = blocks.rope(w, base=10_000, local=True)
        # llama.cpp's files lack the scale. Only the 27B model, with 62 layers, has its own.
        scale = None
        if self.depth == 62:
            scale = (w.width / w.count("attention.head_count")) ** -0.5
        self.layers = []
        for index, window in enumerate(blocks.windows(w, period=6)):
            name = f"blk.{index}"
            attention = Attention(
                w,
                index,
                self.causal,
                rope=local_rope if window else global_rope,
                window=window,
                scale=scale,
                head_norms=True,
                post_norm=w.rms_norm(f"{name}.post_attention_norm"),
            )
            post_norm = w.rms_norm(f"{name}.post_ffw_norm")
            layer = Layer(
                attention=attention,
                attention_norm=w.rms_norm(f"{name}.attn_norm"),
                feed_forward=FeedForward(w, name, "gelu_tanh", post_norm=post_norm),
                feed_forward_norm=w.rms_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids], scale=math.sqrt(self.width))
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


class GemmaEmbedding(Gemma3):
    decoder = False


class Gemma3Conversion(LocalRopeConversion):
    architecture = "gemma3"
    defaults = {
        **sizes(width=2304, layers=26, heads=8, feed_forward=9216, positions=131072),
        **ROPE_DEFAULTS,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": None,
        "layer_types": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
        "attention_bias": False,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
        "is_causal": True,
    }
    fixed = {"attn_logit_softcapping": None}
    own_names = {"hidden_act": "hidden_activation", "local_rope_theta": "rope_local_base_freq"}
    multimodal_types = ("gemma3",)
    tokenizer_class = "GemmaTokenizer"

    def __init__(self, config: Config) -> None:
        self.is_embedding_model = bool(config["use_bidirectional_attention"])
        if self.is_embedding_model:
            self.architecture = "gemma-embedding"
        super().__init__(config)

    def size_settings(self) -> Settings:
        settings = super().size_settings()
        settings["final_logit_softcapping"] = self.config["final_logit_softcapping"]
        return settings

    def layer_settings(self) -> Settings:
        settings = super().layer_settings()
        settings["attention.scale"] = self.config["query_pre_attn_scalar"] ** -0.5
        return settings

    def is_causal(self) -> bool:
        return not self.is_embedding_model and super().is_causal()

    def sliding_window(self) -> int | None:
        if self.is_embedding_model:  # whose setting already counts both sides
            return self.config["sliding_window"]
        return super().sliding_window()

    def sliding_window_pattern(self) -> int | None:
        return self.config["sliding_window_pattern"]

    def convert_tensor(self, name: str, tensor: StoredTensor) -> PlannedTensor:
        if name.endswith("norm.weight"):  # the original adds 1 as it runs
            return planned(name, tensor.floats() + 1)
        return super().convert_tensor(name, tensor)


ARCHITECTURES = {"gemma3": Gemma3, "gemma-embedding": GemmaEmbedding}
MODEL_TYPES = {"gemma3_text": Gemma3Conversion}
