"""GPT-2 (Radford et al., 2019)."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Gpt2(Transformer):
    decoder = learned_positions = True

    def build(self, w: Weights) -> None:
        self.positions = w.table("position_embd", self.context_length)
        self.layers = [
            Layer(
                Attention(w, n, self.causal),
                w.layer_norm(f"blk.{n}.attn_norm"),
                FeedForward(w, f"blk.{n}", "gelu_tanh"),
                w.layer_norm(f"blk.{n}.ffn_norm"),
            )
            for n in range(self.depth)
        ]
        self.output_norm = w.layer_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens, self.positions], [batch.ids, batch.positions])
        return ops.norm(blocks.pre_norm_stack(ops, x, batch, self.layers), self.output_norm)
