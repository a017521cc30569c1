"""An architecture that neither tokenmill nor the gguf package knows, in one file.

It computes what Qwen2 does. Its folders have their own names for everything, count a norm's
weights from 1, and store matrices as [input, output].
"""

# ruff: noqa: RUF012

from tokenmill.core.models import blocks
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.conversion.rotary import ROPE_DEFAULTS, RopeConversion
from tokenmill.core.models.conversion.tensors import planned
from tokenmill.core.models.transformer import Transformer


class Toy(Transformer):
    decoder = True

    def build(self, w):
        rope = blocks.rope(w, base=10_000)
        self.layers = []
        for index, window in enumerate(blocks.windows(w)):
            layer = Layer(
                attention=Attention(w, index, self.causal, rope=rope, window=window),
                attention_norm=w.rms_norm(f"blk.{index}.attn_norm"),
                feed_forward=FeedForward(w, f"blk.{index}", "silu"),
                feed_forward_norm=w.rms_norm(f"blk.{index}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("output_norm")

    def forward(self, ops, batch):
        x = ops.lookup([self.tokens], [batch.ids])
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


class ToyConversion(RopeConversion):
    architecture = "toy"
    defaults = ROPE_DEFAULTS | {
        "width": 8,
        "depth": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": None,
        "intermediate_size": 32,
        "max_position_embeddings": 16,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "is_causal": True,
    }
    fixed = {"wobble": False}
    own_names = {"hidden_size": "width", "num_hidden_layers": "depth"}
    own_code = r"modeling_toy\.ToyModel"
    tokenizer_class = "Qwen2Tokenizer"
    overrides_tokenizer_class = True
    tensor_prefixes = ("toy.",)
    unused_tensors = (r"^step_count$",)
    tensor_names = {
        r"embed_tokens": "token_embd",
        r"lm_head": "output",
        r"norm": "output_norm",
        r"floors\.(\d+)\.input_layernorm": r"blk.\1.attn_norm",
        r"floors\.(\d+)\.post_attention_layernorm": r"blk.\1.ffn_norm",
        r"floors\.(\d+)\.self_attn\.([qkv])_proj": r"blk.\1.attn_\2",
        r"floors\.(\d+)\.self_attn\.o_proj": r"blk.\1.attn_output",
        r"floors\.(\d+)\.mlp\.(gate|up|down)_proj": r"blk.\1.ffn_\2",
    }

    def convert_tensor(self, name, tensor):
        if name.endswith("norm.weight"):
            return planned(name, tensor.floats() + 1)
        if name.startswith("blk."):
            return planned(name, tensor.values.T, tensor.dtype)
        return super().convert_tensor(name, tensor)


ARCHITECTURES = {"toy": Toy}
MODEL_TYPES = {"toy": ToyConversion}
