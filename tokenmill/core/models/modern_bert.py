"""ModernBERT (Warner et al., 2024): pre-norm, GeGLU, and two local layers to each global one."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.conversion.base import ENCODER_FIXED, POOLING_TYPES, Conversion, Settings
from tokenmill.core.models.conversion.config import sizes
from tokenmill.core.models.conversion.rotary import ROPE_DEFAULTS, LocalRopeConversion
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class ModernBert(Transformer):
    classifier_activation = "gelu"

    def build(self, w: Weights) -> None:
        pooling_names = {POOLING_TYPES["mean"]: "mean", POOLING_TYPES["cls"]: "cls"}
        pooling_type = w.setting("classifier.pooling_type", int, None)
        self.classifier_pooling = pooling_names.get(pooling_type, "")
        global_rope = blocks.rope(w, base=160_000)
        local_rope = blocks.rope(w, base=10_000, local=True)
        self.input_norm = w.layer_norm("token_embd_norm")
        self.layers = []
        for index, window in enumerate(blocks.windows(w, period=3, global_at=0)):
            name = f"blk.{index}"
            rope = local_rope if window else global_rope
            layer = Layer(
                attention=Attention(w, index, self.causal, rope=rope, window=window),
                # The input norm does for the first layer.
                attention_norm=w.layer_norm(f"{name}.attn_norm") if index > 0 else None,
                feed_forward=FeedForward(w, name, "gelu", fused=True),
                feed_forward_norm=w.layer_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.layer_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids])
        x = ops.norm(x, self.input_norm)
        x = ops.copy(x)  # the next norm would overwrite it
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


class ModernBertConversion(LocalRopeConversion):
    architecture = "modern-bert"
    defaults = {
        **sizes(width=768, layers=22, heads=12, feed_forward=1152, positions=8192),
        **ROPE_DEFAULTS,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "global_rope_theta": 160e3,
        "local_rope_theta": 1e4,
        "local_attention": 128,
        "sliding_window": None,
        "global_attn_every_n_layers": None,
        "layer_types": None,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        "attention_bias": False,
        "mlp_bias": False,
        "norm_bias": False,
        "classifier_bias": False,
    }
    fixed = ENCODER_FIXED
    own_names = {
        "hidden_act": "hidden_activation",
        "layer_norm_eps": "norm_eps",
        "rope_theta": "global_rope_theta",
    }
    scaled_layer_types = ("full_attention", "sliding_attention")
    tokenizer_class = "TokenizersBackend"
    tensor_names = {r"head\.dense": "cls", r"head\.norm": "cls.norm"}
    optional_biases = {
        **Conversion.optional_biases,
        "norm_bias": r"norm\.bias",
        "classifier_bias": r"^cls\.bias",
    }

    def sliding_window(self) -> int | None:
        return super().sliding_window() or self.config["local_attention"]

    def sliding_window_pattern(self) -> int | None:
        return self.config["global_attn_every_n_layers"]

    def classifier_settings(self) -> Settings:
        pooling = "mean" if self.config["classifier_pooling"] == "mean" else "cls"
        return super().classifier_settings() | {
            "classifier.pooling_type": POOLING_TYPES[pooling],
            "classifier.activation": self.config["classifier_activation"],
        }


ARCHITECTURES = {"modern-bert": ModernBert}
MODEL_TYPES = {"modernbert": ModernBertConversion}
