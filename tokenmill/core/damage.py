"""Find the zeros that a broken download leaves in a model file of the right size.

A GGUF has no checksum. These checks read little, and look only for zeros that no training gives.
"""

import numpy as np

from tokenmill.core.gguf_file import GGUFFile, Tensor
from tokenmill.errors import RequestError

_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")
_MOST_PADDING = 0.05  # the share of a vocabulary's rows that may be fillers
_SAMPLED_ROWS = 256
_SAMPLED_BYTES = 64
# These can be zero in a sound model. RoBERTa's one segment is.
_MAY_BE_ZERO = ("bias", "token_types", "attn_sinks")


def refuse_zeroed(file: GGUFFile, label: str) -> None:
    weights = [
        tensor
        for tensor in file.tensors.values()
        if not any(word in tensor.name for word in _MAY_BE_ZERO)
    ]
    for tensor in weights:
        if _is_zeroed(tensor, is_last=tensor is weights[-1]):
            raise RequestError(
                f"Tensor {tensor.name} of {label} holds zeros in place of weights, as after a "
                "broken download; download the model again."
            )


def _is_zeroed(tensor: Tensor, is_last: bool) -> bool:
    if tensor.name in _VOCABULARY_TABLES:
        return _share_of_zero_rows(tensor) > _MOST_PADDING
    if tensor.name.endswith("norm.weight") and not tensor.data.any():
        return True
    return is_last and not tensor.data.ravel()[-_SAMPLED_BYTES:].any()


def _share_of_zero_rows(tensor: Tensor) -> float:
    step = max(1, len(tensor.data) // _SAMPLED_ROWS)
    starts = tensor.data[::step, :_SAMPLED_BYTES]
    return float(np.mean(~starts.any(axis=1)))
