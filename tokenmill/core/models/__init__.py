"""The architectures. A model is read from a file's header, and runs on any back end.

Each architecture's module holds its layers and the conversion of its transformers folders. It
lists them in its own `ARCHITECTURES` and `MODEL_TYPES`, which are gathered here.
"""

import importlib

from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.models.conversion.base import Conversion
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights
from tokenmill.errors import RequestError

ARCHITECTURES: dict[str, type[Transformer]] = {}  # by a GGUF's `general.architecture`
MODEL_TYPES: dict[str, type[Conversion]] = {}  # by a config.json's `model_type`


def register(module_name: str) -> None:
    module = importlib.import_module(module_name, package=__name__)
    ARCHITECTURES.update(module.ARCHITECTURES)
    MODEL_TYPES.update(module.MODEL_TYPES)


register(".bert")
register(".mpnet")
register(".nomic_bert")
register(".modern_bert")
register(".t5")
register(".gpt2")
register(".llama")
register(".qwen")
register(".phi3")
register(".gemma3")
register(".gpt_oss")


def read_transformer(file: GGUFFile) -> Transformer:
    name = file.get("general.architecture", str, "(none)")
    if name not in ARCHITECTURES:
        raise RequestError(
            f"The architecture {name} is not supported; use one of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name](Weights(file, name))
