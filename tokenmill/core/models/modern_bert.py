"""ModernBERT (Warner et al., 2024): pre-norm, GeGLU, and two local layers to each global one."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class ModernBert(Transformer):
    classifier_activation = "gelu"

    def build(self, w: Weights) -> None:
        stored_pooling = w.setting("classifier.pooling_type", int, None)
        self.classifier_pooling = {1: "mean", 2: "cls"}.get(stored_pooling, "")
        far, near = blocks.rope(w, 160000), blocks.rope(w, 10000, local=True)
        self.input_norm = w.layer_norm("token_embd_norm")
        self.layers = [
            Layer(
                Attention(w, n, self.causal, rope=near if window else far, window=window),
                w.layer_norm(f"blk.{n}.attn_norm") if n else None,
                FeedForward(w, f"blk.{n}", "gelu", fused=True),
                w.layer_norm(f"blk.{n}.ffn_norm"),
            )
            for n, window in enumerate(blocks.windows(w, period=3, global_at=0))
        ]
        self.output_norm = w.layer_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.norm(ops.lookup([self.tokens], [batch.ids]), self.input_norm)
        x = ops.copy(x)  # the next norm would overwrite it
        return ops.norm(blocks.pre_norm_stack(ops, x, batch, self.layers), self.output_norm)
