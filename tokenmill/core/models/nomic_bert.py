"""nomic-embed-text: BERT with RoPE, and either SwiGLU or experts in alternate layers."""

import re
from collections.abc import Iterator, Mapping

from tokenmill.core.models.bert import BERT_DEFAULTS, Bert
from tokenmill.core.models.blocks import Experts, FeedForward
from tokenmill.core.models.conversion.base import ENCODER_FIXED, Settings
from tokenmill.core.models.conversion.config import Config, first_given
from tokenmill.core.models.conversion.rotary import ROPE_DEFAULTS, RopeConversion
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    planned,
    unimplemented_tensor,
)
from tokenmill.core.models.weights import Weights
from tokenmill.errors import RequestError


class NomicBert(Bert):
    learned_positions = False

    def feed_forward(self, w: Weights, index: int) -> FeedForward | Experts:
        return FeedForward(w, f"blk.{index}", "silu")


class NomicBertMoe(NomicBert):
    def feed_forward(self, w: Weights, index: int) -> FeedForward | Experts:
        name = f"blk.{index}"
        if index % w.count("moe_every_n_layers") != 1:
            return FeedForward(w, name, "gelu")
        if not w.has(f"{name}.ffn_exps_bias"):
            raise RequestError(
                "This nomic-bert-moe file lacks the experts' bias, which llama.cpp's converter "
                "drops; give the model's hub id or folder instead."
            )
        return Experts(w, name, "gelu", renormalize=False)


# The keys that only nomic's own code reads. It names some as GPT-2 does.
_OWN_CODE_KEYS = (
    "n_positions",
    "activation_function",
    "layer_norm_epsilon",
    "causal",
    "rotary_emb_base",
    "rotary_emb_fraction",
    "rotary_scaling_factor",
    "max_trained_positions",
    "moe_every_n_layers",
    "moe_top_k",
    "num_experts",
)
_EXPERTS = r"encoder\.layers\.(?P<layer>\d+)\.mlp\.experts\.(?P<part>mlp\.w1|mlp\.w2|bias)"


class NomicBertConversion(RopeConversion):
    architecture = "nomic-bert"
    defaults = {
        **BERT_DEFAULTS,
        **ROPE_DEFAULTS,
        **dict.fromkeys(_OWN_CODE_KEYS),
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "type_vocab_size": 2,
        "rope_theta": None,
    }
    fixed = ENCODER_FIXED | {
        "prenorm": False,
        "use_rms_norm": False,
        "parallel_block": False,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "moe_normalize_expert_weights": False,
        "expert_choice_router": False,
        "num_shared_experts": 0,
    }
    aliases = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
    }
    own_names = {
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "layer_norm_eps": "layer_norm_epsilon",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "moe_top_k",
    }
    own_code = (
        r"(nomic-ai/[\w.-]+--)?(configuration|modeling)_hf_nomic_bert\.NomicBert"
        r"(Config|Model|For(PreTraining|SequenceClassification|TokenClassification"
        r"|MultipleChoice|QuestionAnswering))"
    )
    tokenizer_class = "BertTokenizer"
    tensor_prefixes = ("nomic_bert.", "bert.")

    def __init__(self, config: Config) -> None:
        self.has_experts = bool(config["moe_every_n_layers"])
        if self.has_experts:
            self.architecture = "nomic-bert-moe"
        super().__init__(config)

    def size_settings(self) -> Settings:
        settings = super().size_settings()
        settings["moe_every_n_layers"] = self.config["moe_every_n_layers"]
        if self.config["rotary_scaling_factor"]:  # its dynamic scaling starts past this length
            settings["context_length"] = self.config["max_trained_positions"] or 2048
        return settings

    def is_causal(self) -> bool:
        return bool(self.config["causal"])

    def rope_base(self) -> float:
        usual = 1e4 if self.has_experts else 1e3
        return first_given(self.config["rope_theta"], self.config["rotary_emb_base"], usual)

    def rotary_fraction(self, rope: Config) -> float:
        return self.config["rotary_emb_fraction"] or 1

    def convert_experts(
        self, name: str, stored: Mapping[str, StoredTensor]
    ) -> Iterator[PlannedTensor]:
        match = re.fullmatch(_EXPERTS, name)
        if not match:
            raise unimplemented_tensor(name)
        tensor = stored[name]
        block = f"blk.{match['layer']}"
        if match["part"] == "bias":  # one for all the experts
            yield planned(f"{block}.ffn_exps_bias.weight", tensor.floats()[None])
            return
        width = tensor.values.shape[1]
        stack = tensor.values.reshape(self.settings["expert_count"], -1, width)
        if match["part"] == "mlp.w1":
            yield planned(f"{block}.ffn_up_exps.weight", stack, tensor.dtype)
        else:
            yield planned(f"{block}.ffn_down_exps.weight", stack.swapaxes(1, 2), tensor.dtype)


ARCHITECTURES = {"nomic-bert": NomicBert, "nomic-bert-moe": NomicBertMoe}
MODEL_TYPES = {"nomic_bert": NomicBertConversion}
