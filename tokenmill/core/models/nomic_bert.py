"""nomic-embed-text: BERT with RoPE, and either SwiGLU or experts in alternate layers."""

from tokenmill.core.models.bert import Bert
from tokenmill.core.models.blocks import Experts, FeedForward
from tokenmill.core.models.weights import Weights
from tokenmill.errors import RequestError


class NomicBert(Bert):
    learned_positions = False

    def feed_forward(self, w: Weights, layer: int) -> FeedForward | Experts:
        return FeedForward(w, f"blk.{layer}", "silu")


class NomicBertMoe(NomicBert):
    def feed_forward(self, w: Weights, layer: int) -> FeedForward | Experts:
        if layer % w.count("moe_every_n_layers") == 1:
            if not w.has(f"blk.{layer}.ffn_exps_bias"):
                raise RequestError(
                    "This nomic-bert-moe file lacks the experts' bias, which llama.cpp's converter "
                    "drops; give the model's hub id or folder instead."
                )
            return Experts(w, f"blk.{layer}", "gelu", renormalize=False)
        return FeedForward(w, f"blk.{layer}", "gelu")
