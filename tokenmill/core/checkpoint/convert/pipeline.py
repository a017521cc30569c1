"""What a sentence-transformers folder adds to its transformer: pooling, dense layers, prompts.

`test_model_settings.py` holds the tables here against that library's own classes.
"""

import json
from pathlib import Path
from typing import Any

from tokenmill.core.checkpoint.convert.own_code import unknown_code
from tokenmill.core.checkpoint.folder import inside, read_json, read_tensors
from tokenmill.core.models.conversion.config import Config, unimplemented_setting
from tokenmill.core.models.conversion.tensors import PlannedTensor, planned
from tokenmill.errors import RequestError

# The first of these that holds anything is the transformer module's configuration.
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED: Config = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}
# For each kind of module, the settings of which only this value is implemented.
FIXED: dict[str, Config] = {
    "Transformer": {
        "processing_kwargs": {},
        "query_length": None,
        "document_length": None,
        "query_expansion": None,
        "tokenizer_name_or_path": None,
    },
    "Dense": _POOLED | {"use_residual": False},
    "Normalize": _POOLED,
    "LogitScore": {"module_input_name": "causal_logits"},
}
# By the transformer's task: what it takes from the model, and its name for that.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# Arguments that the module hands on to transformers, each under its newer and its older name.
HANDED_ON = {
    "model_kwargs": "model_args",
    "processor_kwargs": "tokenizer_args",
    "config_kwargs": "config_args",
}
_HARMLESS_ARGUMENTS = (
    "trust_remote_code",
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "add_pooling_layer",
    "use_safetensors",
    "use_cache",
    "use_fast",
    "padding_side",
)


def _refuse_unimplemented(kind: str, config: Config, file: str) -> None:
    for key, implemented in FIXED[kind].items():
        if config.get(key) not in (None, implemented):
            raise unimplemented_setting(file, key, config[key])


def _handed_on(config: Config, name: str) -> Config:
    return config.get(HANDED_ON[name]) or config.get(name) or {}


def _transformer_file(folder: Path) -> str | None:
    for name in TRANSFORMER_FILES:
        if read_json(folder / name, {}):
            return name
    return None


class Pipeline:
    """Without a modules.json, sentence-transformers reads none of its other files."""

    def __init__(self, folder: Path) -> None:
        self.transformer_folder = folder
        self.tensors: list[PlannedTensor] = []
        self.pooling: str | None = None
        self.lowercase = False
        self.max_tokens: int | None = None
        self.score_tokens: list[int] | None = None  # a LogitScore's true token, and its false one
        # Whether rows go through the chat template. None leaves it to whether there is one.
        self.uses_messages: bool | None = None
        self.metadata: dict[str, Any] = {}  # keys go under `tokenmill.`
        self._activations: list[str] = []
        self._task = "feature-extraction"

        modules = read_json(folder / "modules.json", [])
        for position, module in enumerate(modules):
            self._read_module(position, module["type"], inside(folder, module["path"]))
        extras = read_json(folder / "config_sentence_transformers.json", {}) if modules else {}
        if extras.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise unimplemented_setting(
                "config_sentence_transformers.json", "model_type", extras["model_type"]
            )
        self.metadata |= {
            "pooling": self.pooling,
            "dense_activations": self._activations or None,
            "prompts": json.dumps(extras["prompts"]) if extras.get("prompts") else None,
            "default_prompt_name": extras.get("default_prompt_name"),
            "dimensions": extras.get("truncate_dim"),
        }

    def _read_module(self, position: int, class_name: str, path: Path) -> None:
        if not class_name.startswith("sentence_transformers."):
            raise unknown_code("modules.json", class_name)
        kind = class_name.rsplit(".", 1)[-1]
        if kind == "Transformer" and position == 0:
            self._read_transformer(path)
        elif kind == "Pooling" and self._task == "feature-extraction" and not self.pooling:
            self._read_pooling(read_json(path / "config.json"))
        elif kind == "Dense" and self._takes_dense():
            self._read_dense(path)
        elif kind == "Normalize":
            _refuse_unimplemented(kind, read_json(path / "config.json", {}), "Normalize module")
            self.metadata["normalize"] = True
        elif kind == "LogitScore":
            self._read_logit_score(read_json(path / "config.json"))
        elif kind != "Dropout":  # which acts only in training
            raise RequestError(
                f"The model's pipeline has a {kind} module there that is not implemented."
            )

    def _takes_dense(self) -> bool:
        """Up to two dense layers stand between the pooling and the normalisation."""
        if not self.pooling or self.metadata["normalize"]:
            return False
        return len(self._activations) < 2

    def _read_transformer(self, path: Path) -> None:
        self.transformer_folder = path
        self.uses_messages = False
        file = _transformer_file(path)
        if file is None:
            return
        config = read_json(path / file)
        _refuse_unimplemented("Transformer", config, file)
        self._read_task(config, file)
        for name in HANDED_ON:
            for key, value in _handed_on(config, name).items():
                is_limit = name == "processor_kwargs" and key == "model_max_length"
                if key not in _HARMLESS_ARGUMENTS and not is_limit:
                    raise unimplemented_setting(file, f"{name}.{key}", value)
        limit = _handed_on(config, "processor_kwargs").get("model_max_length")
        self.max_tokens = limit or config.get("max_seq_length")
        self.lowercase = bool(config.get("do_lower_case"))

    def _read_task(self, config: Config, file: str) -> None:
        self._task = config.get("transformer_task", self._task)
        if self._task not in _OUTPUTS:
            raise unimplemented_setting(file, "transformer_task", self._task)
        if "modality_config" not in config:
            return
        taken, output_name = _OUTPUTS[self._task]
        text = config["modality_config"].get("text", {})
        if text.get("method") != "forward" or text.get("method_output_name") != taken:
            raise unimplemented_setting(file, "modality_config", text)
        if config.get("module_output_name") != output_name:
            raise unimplemented_setting(
                file, "module_output_name", config.get("module_output_name")
            )
        self.uses_messages = "message" in config["modality_config"]

    def _read_pooling(self, config: Config) -> None:
        if self.uses_messages:
            raise RequestError(
                "The model's pipeline wraps each text in a chat message (its modality_config), "
                "which is not implemented."
            )
        flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)]
        modes = config.get("pooling_mode") or flagged or "mean"
        if isinstance(modes, str):
            modes = [modes]
        self.pooling = "+".join(modes).replace("lasttoken", "last")
        self.metadata["normalize"] = False
        self.metadata["pool_prompt"] = bool(config.get("include_prompt", True))

    def _read_dense(self, path: Path) -> None:
        config = read_json(path / "config.json")
        _refuse_unimplemented("Dense", config, "Dense module")
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch."):
            raise unimplemented_setting("Dense module", "activation_function", activation)
        layer = f"dense_{len(self._activations) + 2}"  # llama.cpp counts modules from 0
        for stored_name, tensor in read_tensors(path).items():
            name = f"{layer}.{stored_name.removeprefix('linear.')}"
            self.tensors.append(planned(name, tensor.values, tensor.dtype))
        self._activations.append(activation.rsplit(".", 1)[-1].lower())

    def _read_logit_score(self, config: Config) -> None:
        _refuse_unimplemented("LogitScore", config, "LogitScore module")
        self.score_tokens = [int(config["true_token_id"])]
        if config.get("false_token_id") is not None:
            self.score_tokens.append(int(config["false_token_id"]))
