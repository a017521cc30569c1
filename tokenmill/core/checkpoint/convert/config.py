"""Read a config.json as transformers does: each model type sees only the keys that it knows.

Real folders are full of stray keys, left by other architectures and by older versions.
"""

from pathlib import Path

from tokenmill.core.checkpoint.convert.own_code import refuse_unknown_code
from tokenmill.core.checkpoint.folder import read_json
from tokenmill.core.models import MODEL_TYPES
from tokenmill.core.models.conversion.base import Conversion
from tokenmill.core.models.conversion.config import Config, unimplemented_setting
from tokenmill.errors import RequestError

# Every model type has these.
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


def read_conversion(folder: Path) -> Conversion:
    """The conversion of the folder's model type, with the folder's settings."""
    if (folder / "adapter_config.json").is_file():
        raise RequestError(
            f"{folder} holds a PEFT adapter (adapter_config.json), which is not implemented; "
            "merge it into the model and save that."
        )
    saved = read_json(folder / "config.json")
    refuse_unknown_code(saved.get("auto_map"), saved.get("model_type"), "config.json")
    saved = _language_model(saved)
    model_type = saved.get("model_type")
    if model_type not in MODEL_TYPES:
        raise RequestError(
            f"The architecture {model_type} is not supported; use one of {', '.join(MODEL_TYPES)}."
        )
    conversion_class = MODEL_TYPES[model_type]
    _refuse_unimplemented(saved, conversion_class)
    return conversion_class(_with_defaults(saved, conversion_class))


def _language_model(saved: Config) -> Config:
    """A multimodal model keeps its language model's settings in `text_config`."""
    for model_type, conversion_class in MODEL_TYPES.items():
        if saved.get("model_type") in conversion_class.multimodal_types:
            common = {key: saved[key] for key in COMMON if key in saved}
            return common | saved["text_config"] | {"model_type": model_type}
    return saved


def _refuse_unimplemented(saved: Config, conversion_class: type[Conversion]) -> None:
    fixed = COMMON_FIXED | conversion_class.fixed
    if saved.get("is_causal") is False:  # it attends both ways, as it says twice
        fixed.pop("use_bidirectional_attention", None)
    for key, implemented in fixed.items():
        if saved.get(key) not in (None, {}, implemented):
            raise unimplemented_setting("config.json", key, saved[key])
    quantization = saved.get("quantization_config") or {}
    method = quantization.get("quant_method")
    if method not in (None, "mxfp4"):
        raise RequestError(
            f"Weights quantised by {method} cannot be read; use the original or a GGUF."
        )


def _with_defaults(saved: Config, conversion_class: type[Conversion]) -> Config:
    config = dict(conversion_class.defaults)
    for key in (*COMMON, *conversion_class.defaults):
        if key in saved:
            config[key] = saved[key]
    for alias, key in conversion_class.aliases.items():
        if saved.get(alias) is not None:
            config[key] = saved[alias]
    return config
