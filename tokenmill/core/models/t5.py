"""T5's encoder (Raffel et al., 2020): unscaled attention, with a learned bias by distance."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.conversion.base import ENCODER_FIXED, Conversion, Settings
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class T5Encoder(Transformer):
    def build(self, w: Weights) -> None:
        w.ignore("dec.")
        self.layers = []
        for index in range(self.depth):
            name = f"enc.blk.{index}"
            if index == 0 or w.has(f"{name}.attn_rel_b"):  # the others use the one before
                bias = blocks.relative_bias(w, f"{name}.attn_rel_b")
            attention = Attention(
                w, index, self.causal, scale=1, bias=bias, prefix="enc.blk", output="attn_o"
            )
            activation = "gelu_tanh" if w.has(f"{name}.ffn_gate") else "relu"
            layer = Layer(
                attention=attention,
                attention_norm=w.rms_norm(f"{name}.attn_norm"),
                feed_forward=FeedForward(w, name, activation),
                feed_forward_norm=w.rms_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("enc.output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids])
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


class T5Conversion(Conversion):
    architecture = "t5encoder"
    defaults = {
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "n_positions": 512,  # the length that it was trained on
        "relative_attention_num_buckets": 32,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "dense_act_fn": None,
    }
    fixed = ENCODER_FIXED | {"relative_attention_max_distance": 128}
    aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    own_names = aliases | {
        "intermediate_size": "d_ff",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    }
    has_position_limit = False
    tokenizer_class = "T5Tokenizer"
    unused_tensors = (r"^encoder\.embed_tokens\.",)  # a copy of the shared table

    def activation(self) -> str:
        if self.config["dense_act_fn"]:
            return self.config["dense_act_fn"]
        feed_forward = self.config["feed_forward_proj"]
        return feed_forward.replace("gated-gelu", "gelu_new").removeprefix("gated-")

    def position_settings(self) -> Settings:
        return {"attention.relative_buckets_count": self.config["relative_attention_num_buckets"]}


class Mt5Conversion(T5Conversion):
    defaults = T5Conversion.defaults | {
        "d_ff": 1024,
        "num_layers": 8,
        "num_heads": 6,
        "feed_forward_proj": "gated-gelu",
    }


ARCHITECTURES = {"t5": T5Encoder, "t5encoder": T5Encoder}
MODEL_TYPES = {"t5": T5Conversion, "mt5": Mt5Conversion}
