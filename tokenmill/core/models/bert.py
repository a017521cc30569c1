"""BERT (Devlin et al., 2019), and with it RoBERTa, XLM-R, DistilBERT and MPNet."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, Experts, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.parts import InputEmbedding
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Bert(Transformer):
    learned_positions = True
    input_embedding: InputEmbedding

    def build(self, w: Weights) -> None:
        self.positions = (
            w.table("position_embd", self.context_length) if self.learned_positions else None
        )
        self.segments = w.table("token_types") if w.has("token_types") else None
        if self.segments is None:  # DistilBERT, whose activation llama.cpp's files do not record
            self.classifier_activation = "relu"
        rope = None if self.learned_positions else blocks.rope(w, 10000)
        bias = blocks.relative_bias(w, "attn_rel_b") if w.architecture == "mpnet" else None
        self.layers = [
            Layer(
                Attention(w, n, self.causal, rope=rope, bias=bias),
                w.layer_norm(f"blk.{n}.attn_output_norm"),
                self.feed_forward(w, n),
                w.layer_norm(f"blk.{n}.layer_output_norm"),
            )
            for n in range(self.depth)
        ]
        tables = tuple(table for table in (self.tokens, self.segments, self.positions) if table)
        first = self.layers[0].attention.qkv
        self.input_embedding = InputEmbedding(tables, w.layer_norm("token_embd_norm"), first)

    def feed_forward(self, w: Weights, layer: int) -> FeedForward | Experts:
        return FeedForward(w, f"blk.{layer}", "gelu")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        rows = [batch.ids]
        if self.segments:
            rows.append(batch.segments % self.segments.shape[0])
        if self.positions:
            rows.append(batch.positions)
        x, qkv = ops.project_input(self.input_embedding, rows)
        return blocks.post_norm_stack(ops, x, qkv, batch, self.layers)
