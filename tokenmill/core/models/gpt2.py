"""GPT-2 (Radford et al., 2019)."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.conversion.base import DECODER_FIXED, Conversion
from tokenmill.core.models.conversion.tensors import PlannedTensor, StoredTensor, planned
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Gpt2(Transformer):
    decoder = True
    learned_positions = True

    def build(self, w: Weights) -> None:
        self.positions = w.table("position_embd", self.context_length)
        self.layers = []
        for index in range(self.depth):
            name = f"blk.{index}"
            layer = Layer(
                attention=Attention(w, index, self.causal),
                attention_norm=w.layer_norm(f"{name}.attn_norm"),
                feed_forward=FeedForward(w, name, "gelu_tanh"),
                feed_forward_norm=w.layer_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.layer_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens, self.positions], [batch.ids, batch.positions])
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


class Gpt2Conversion(Conversion):
    architecture = "gpt2"
    defaults = {
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "is_causal": True,
    }
    fixed = DECODER_FIXED | {
        "add_cross_attention": False,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    own_names = aliases | {
        "intermediate_size": "n_inner",
        "hidden_act": "activation_function",
        "layer_norm_eps": "layer_norm_epsilon",
    }
    tokenizer_class = "GPT2Tokenizer"
    unused_tensors = (r"(^|\.)h\.\d+\.attn\.bias$",)  # the causal mask

    def convert_tensor(self, name: str, tensor: StoredTensor) -> PlannedTensor:
        if name.startswith("blk.") and tensor.values.ndim == 2:  # stored as [input, output]
            return planned(name, tensor.values.T, tensor.dtype)
        return super().convert_tensor(name, tensor)


ARCHITECTURES = {"gpt2": Gpt2}
MODEL_TYPES = {"gpt2": Gpt2Conversion}
