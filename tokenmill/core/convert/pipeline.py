"""What a sentence-transformers folder adds to its transformer: pooling, dense layers, prompts."""

import json
from pathlib import Path
from typing import Any

from tokenmill.core.convert.folder import inside, read_json, read_tensors
from tokenmill.core.convert.tensors import Planned, planned
from tokenmill.errors import RequestError

_POOLING_FLAGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "last",
}


class Pipeline:
    def __init__(self, folder: Path) -> None:
        self.transformer_folder = folder
        self.tensors: list[Planned] = []
        self.pooling: str | None = None
        self.scores_yes_or_no = False
        self.metadata: dict[str, Any] = {}  # keys go under `tokenmill.`
        activations: list[str] = []
        for module in read_json(folder / "modules.json", []):
            kind, path = module["type"].rsplit(".", 1)[-1], inside(folder, module["path"])
            if kind == "Transformer":
                self.transformer_folder = path
            elif kind == "Pooling":
                self._read_pooling(read_json(path / "config.json"))
            elif kind == "Normalize":
                self.metadata["normalize"] = True
            elif kind == "LogitScore":
                self.scores_yes_or_no = True
            elif (
                kind == "Dense"
                and self.pooling
                and len(activations) < 2
                and not self.metadata["normalize"]
            ):
                activations.append(self._read_dense(path, f"dense_{len(activations) + 2}"))
            else:
                raise RequestError(
                    f"The model's pipeline has a {kind} module there that is not implemented."
                )
        options = read_json(self.transformer_folder / "sentence_bert_config.json", {})
        if self.pooling and "message" in options.get("modality_config", {}):
            raise RequestError(
                "The model's pipeline wraps each text in a chat message (its modality_config), "
                "which is not implemented."
            )
        self.lowercase = bool(options.get("do_lower_case"))
        self.max_tokens = options.get("max_seq_length") or read_json(
            self.transformer_folder / "tokenizer_config.json", {}
        ).get("model_max_length")
        extras = read_json(folder / "config_sentence_transformers.json", {})
        self.metadata |= {
            "pooling": self.pooling,
            "dense_activations": activations or None,
            "prompts": json.dumps(extras["prompts"]) if extras.get("prompts") else None,
            "default_prompt_name": extras.get("default_prompt_name"),
            "dimensions": extras.get("truncate_dim"),
        }

    def _read_pooling(self, config: dict[str, Any]) -> None:
        flagged = [
            key.removeprefix("pooling_mode_")
            for key, on in config.items()
            if key.startswith("pooling_mode_") and on
        ]
        modes = config.get("pooling_mode") or flagged
        modes = [modes] if isinstance(modes, str) else modes
        self.pooling = "+".join(_POOLING_FLAGS.get(mode, mode) for mode in modes)
        self.metadata |= {
            "normalize": False,
            "pool_prompt": bool(config.get("include_prompt", True)),
        }

    def _read_dense(self, path: Path, name: str) -> str:
        config = read_json(path / "config.json")
        if config.get("use_residual"):
            raise RequestError("A Dense module with use_residual is not implemented.")
        for part, tensor in read_tensors(path).items():
            self.tensors.append(
                planned(f"{name}.{part.removeprefix('linear.')}", tensor.values, tensor.dtype)
            )
        return str(config.get("activation_function") or "Identity").rsplit(".", 1)[-1].lower()
