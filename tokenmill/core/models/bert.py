"""BERT (Devlin et al., 2019), and with it RoBERTa, XLM-R, CamemBERT and DistilBERT."""

import numpy as np

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, Experts, FeedForward, Layer
from tokenmill.core.models.conversion.base import ENCODER_FIXED, Conversion, Settings
from tokenmill.core.models.conversion.config import sizes, unimplemented_setting
from tokenmill.core.models.conversion.tensors import PlannedTensor, StoredTensor, planned
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.parts import InputEmbedding
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Bert(Transformer):
    learned_positions = True
    input_embedding: InputEmbedding

    def build(self, w: Weights) -> None:
        self.positions = None
        rope = None
        if self.learned_positions:
            self.positions = w.table("position_embd", self.context_length)
        else:
            rope = blocks.rope(w, base=10_000)

        self.segments = None
        if w.has("token_types"):
            self.segments = w.table("token_types")
        else:  # DistilBERT, whose activation llama.cpp's files do not record
            self.classifier_activation = "relu"

        bias = self.attention_bias(w)
        self.layers = []
        for index in range(self.depth):
            layer = Layer(
                attention=Attention(w, index, self.causal, rope=rope, bias=bias),
                attention_norm=w.layer_norm(f"blk.{index}.attn_output_norm"),
                feed_forward=self.feed_forward(w, index),
                feed_forward_norm=w.layer_norm(f"blk.{index}.layer_output_norm"),
            )
            self.layers.append(layer)

        tables = tuple(table for table in (self.tokens, self.segments, self.positions) if table)
        first_qkv = self.layers[0].attention.qkv
        self.input_embedding = InputEmbedding(tables, w.layer_norm("token_embd_norm"), first_qkv)

    def attention_bias(self, w: Weights) -> np.ndarray | None:
        return None

    def feed_forward(self, w: Weights, index: int) -> FeedForward | Experts:
        return FeedForward(w, f"blk.{index}", "gelu")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        rows = [batch.ids]
        if self.segments:
            rows.append(batch.segments % self.segments.shape[0])  # RoBERTa has only one
        if self.positions:
            rows.append(batch.positions)
        x, qkv = ops.project_input(self.input_embedding, rows)
        return blocks.post_norm_stack(ops, x, qkv, batch, self.layers)


BERT_DEFAULTS = sizes(width=768, layers=12, heads=12, feed_forward=3072, positions=512) | {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}


class LearnedPositionsConversion(Conversion):
    """Some encoders count positions from past the padding token's id. A GGUF counts from 0."""

    def first_position(self) -> int:
        return 0

    def size_settings(self) -> Settings:
        settings = super().size_settings()
        settings["context_length"] -= self.first_position()
        return settings

    def convert_tensor(self, name: str, tensor: StoredTensor) -> PlannedTensor:
        if name == "position_embd.weight":
            return planned(name, tensor.values[self.first_position() :], tensor.dtype)
        return super().convert_tensor(name, tensor)


class BertConversion(LearnedPositionsConversion):
    architecture = "bert"
    defaults = BERT_DEFAULTS | {"type_vocab_size": 2, "is_decoder": False, "is_causal": None}
    # transformers acted on the kind of position until version 5.
    fixed = {"add_cross_attention": False, "position_embedding_type": "absolute"}
    tokenizer_class = "BertTokenizer"
    tensor_prefixes = ("bert.", "roberta.")

    def is_causal(self) -> bool:
        is_causal = self.config["is_causal"]
        is_decoder = self.config["is_decoder"]
        if is_causal is None:
            return bool(is_decoder)
        if is_causal and is_decoder is False:
            raise unimplemented_setting("config.json", "is_causal", True)
        return super().is_causal()


class RobertaConversion(BertConversion):
    defaults = BertConversion.defaults | {"pad_token_id": 1}
    tokenizer_class = "RobertaTokenizer"

    def first_position(self) -> int:
        return int(self.config["pad_token_id"]) + 1


class XlmRobertaConversion(RobertaConversion):
    tokenizer_class = "XLMRobertaTokenizer"


class CamembertConversion(RobertaConversion):
    tokenizer_class = "CamembertTokenizer"


class DistilBertConversion(Conversion):
    architecture = "bert"
    defaults = {
        "dim": 768,
        "n_layers": 6,
        "n_heads": 12,
        "hidden_dim": 3072,
        "max_position_embeddings": 512,
        "activation": "gelu",
    }
    fixed = ENCODER_FIXED
    aliases = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    own_names = aliases | {"intermediate_size": "hidden_dim", "hidden_act": "activation"}
    tokenizer_class = "BertTokenizer"
    tensor_prefixes = ("distilbert.",)
    unused_tensors = (r"^vocab_",)  # the masked language model's head
    tensor_names = {r"pre_classifier": "cls"}


ARCHITECTURES = {"bert": Bert}
MODEL_TYPES = {
    "bert": BertConversion,
    "roberta": RobertaConversion,
    "xlm-roberta": XlmRobertaConversion,
    "camembert": CamembertConversion,
    "distilbert": DistilBertConversion,
}
