"""The cache key of all that is computed from a model's weights."""

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import build_identity
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.system.code_hash import MODEL_SOURCES, source_hash


def model_key(model: ModelFile, *settings: object) -> tuple[object, ...]:
    """It changes with the model, the settings, the CPU, and any code that could be involved."""
    return model.sha256, settings, build_identity(), source_hash(MODEL_SOURCES), np.__version__
