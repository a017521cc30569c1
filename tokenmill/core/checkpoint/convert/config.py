"""Read a config.json as transformers does: each architecture sees only the keys that it knows.

Real folders are full of stray keys, left by other architectures and by older versions.
`test_model_settings.py` holds these tables against transformers' own classes.
"""

from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.core.checkpoint.convert.own_code import refuse_unknown_code
from tokenmill.core.checkpoint.folder import read_json, refuse_setting
from tokenmill.errors import RequestError

Config = dict[str, Any]


class Family(NamedTuple):
    architecture: str  # in a GGUF
    defaults: Config  # the settings that are implemented, and what transformers assumes
    fixed: Config  # the settings of which only this value is implemented
    aliases: dict[str, str] | None = None  # other names for a setting


def _sizes(width: int, layers: int, heads: int, inner: int, positions: int) -> Config:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "max_position_embeddings": positions,
    }


# Every architecture has these.
COMMON = (
    "model_type",
    "architectures",
    "id2label",
    "vocab_size",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "tie_word_embeddings",
    "tokenizer_class",
    "quantization_config",
)
# These send transformers to other files, or give each layer its own settings.
COMMON_FIXED: Config = {
    "configuration_files": None,
    "per_layer_config": None,
    "transformers_weights": "model.safetensors",
}

_ENCODER = _sizes(768, 12, 12, 3072, 512) | {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
_ENCODER_FIXED: Config = {"is_causal": False}
_BERT = Family(
    "bert",
    _ENCODER | {"type_vocab_size": 2, "is_decoder": False, "is_causal": None},
    # transformers acted on the kind of position until version 5.
    {"add_cross_attention": False, "position_embedding_type": "absolute"},
)
_ROBERTA = _BERT._replace(defaults=_BERT.defaults | {"pad_token_id": 1})

_ROPE: Config = {
    "rope_parameters": None,
    "rope_scaling": None,
    "original_max_position_embeddings": None,
    "head_dim": None,
}
_DECODER = _ROPE | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": None,
    "rope_theta": 1e4,
    "is_causal": True,
}
# The authors' own code acts on this, so the model was not trained to attend one way.
_DECODER_FIXED: Config = {"use_bidirectional_attention": False}
_MISTRAL = _DECODER | _sizes(4096, 32, 32, 14336, 131072) | {"num_key_value_heads": 8}
_QWEN2 = (
    _DECODER
    | _sizes(4096, 32, 32, 22016, 32768)
    | {
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }
)
_T5 = Family(
    "t5encoder",
    {
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "n_positions": 512,  # the length that it was trained on; it has no limit
        "relative_attention_num_buckets": 32,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "dense_act_fn": None,
    },
    _ENCODER_FIXED | {"relative_attention_max_distance": 128},
    {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
)
# nomic's own code names its settings as GPT-2 does, and transformers names them as BERT does.
_NOMIC_CODE = dict.fromkeys(
    (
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
)
_NOMIC = Family(
    "nomic-bert",
    _ENCODER
    | _ROPE
    | _NOMIC_CODE
    | {
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "type_vocab_size": 2,
        "rope_theta": None,
    },
    _ENCODER_FIXED
    | {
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
    },
    {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
    },
)

FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        "bert",
        {
            "dim": 768,
            "n_layers": 6,
            "n_heads": 12,
            "hidden_dim": 3072,
            "max_position_embeddings": 512,
            "activation": "gelu",
        },
        _ENCODER_FIXED,
        {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    ),
    "mpnet": Family("mpnet", _ENCODER, {"relative_attention_num_buckets": 32}),
    "nomic_bert": _NOMIC,
    "modernbert": Family(
        "modern-bert",
        _sizes(768, 22, 12, 1152, 8192)
        | _ROPE
        | {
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
        },
        _ENCODER_FIXED,
    ),
    "t5": _T5,
    "mt5": _T5._replace(
        defaults=_T5.defaults
        | {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
    ),
    "gpt2": Family(
        "gpt2",
        {
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "n_inner": None,
            "n_positions": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "is_causal": True,
        },
        _DECODER_FIXED
        | {
            "add_cross_attention": False,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        {
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
    ),
    "llama": Family(
        "llama",
        _DECODER | _sizes(4096, 32, 32, 11008, 2048) | {"attention_bias": False, "mlp_bias": False},
        _DECODER_FIXED,
    ),
    "mistral": Family(
        "llama", _MISTRAL | {"sliding_window": 4096, "layer_types": None}, _DECODER_FIXED
    ),
    "mixtral": Family(
        "llama",
        _MISTRAL
        | {
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        _DECODER_FIXED,
        {"num_experts": "num_local_experts"},
    ),
    "qwen2": Family("qwen2", _QWEN2, _DECODER_FIXED),
    "qwen3": Family("qwen3", _QWEN2 | {"head_dim": 128, "attention_bias": False}, _DECODER_FIXED),
    "phi3": Family(
        "phi3",
        _DECODER
        | _sizes(3072, 32, 32, 8192, 4096)
        | {
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": None,
            "sliding_window": None,
        },
        _DECODER_FIXED,
    ),
    "gemma3_text": Family(
        "gemma3",
        _sizes(2304, 26, 8, 9216, 131072)
        | _ROPE
        | {
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": None,
            "layer_types": None,
            "final_logit_softcapping": None,
            "use_bidirectional_attention": False,
            "attention_bias": False,
            "tie_word_embeddings": True,
            "vocab_size": 262208,
            "is_causal": True,
        },
        {"attn_logit_softcapping": None},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        _DECODER
        | _sizes(2880, 36, 64, 2880, 131072)
        | {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150e3,
            "sliding_window": 128,
            "layer_types": None,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "attention_bias": True,
        },
        _DECODER_FIXED | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        {"num_experts": "num_local_experts"},
    ),
}


def read_config(folder: Path) -> Config:
    """The settings that the model's architecture acts on, with transformers' defaults."""
    if (folder / "adapter_config.json").is_file():
        raise RequestError(
            f"{folder} holds a PEFT adapter (adapter_config.json), which is not implemented; "
            "merge it into the model and save that."
        )
    saved = read_json(folder / "config.json")
    refuse_unknown_code(saved.get("auto_map"), saved.get("model_type"), "config.json")
    if saved.get("model_type") == "gemma3":  # the language model of one that also sees
        outer = {key: saved[key] for key in COMMON if key in saved}
        saved = outer | saved["text_config"] | {"model_type": "gemma3_text"}
    kind = saved.get("model_type")
    if kind not in FAMILIES:
        raise RequestError(
            f"The architecture {kind} is not supported; use one of {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    _refuse_unimplemented(saved, family)
    config = dict(family.defaults)
    for key in (*COMMON, *family.defaults):
        if key in saved:
            config[key] = saved[key]
    for alias, key in (family.aliases or {}).items():
        if saved.get(alias) is not None:
            config[key] = saved[alias]
    return config


def _refuse_unimplemented(saved: Config, family: Family) -> None:
    fixed = COMMON_FIXED | family.fixed
    if saved.get("is_causal") is False:  # it attends both ways, as it says twice
        fixed.pop("use_bidirectional_attention", None)
    for key, implemented in fixed.items():
        if saved.get(key) not in (None, {}, implemented):
            refuse_setting("config.json", key, saved[key])
    method = (saved.get("quantization_config") or {}).get("quant_method")
    if method not in (None, "mxfp4"):
        raise RequestError(
            f"Weights quantised by {method} cannot be read; use the original or a GGUF."
        )
