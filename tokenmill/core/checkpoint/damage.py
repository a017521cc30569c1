"""Find the zeros that a broken download leaves in a model file of the right size.

A GGUF has no checksum. These checks read little, and look only for zeros that no training gives.
"""

import numpy as np

from tokenmill.core.gguf_file import GGUFFile, Tensor
from tokenmill.errors import RequestError

_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")
_MOST_PADDING = 0.05  # the fraction of a vocabulary's rows that may be fillers
_SAMPLED_ROWS = 256
_SAMPLED_BYTES = 64
# These can be zero in a sound model. RoBERTa's one segment is.
_MAY_BE_ZERO = ("bias", "token_types", "attn_sinks")


def refuse_zeroed(file: GGUFFile, label: str) -> None:
    weights = [tensor for tensor in file.tensors.values() if not _may_be_zero(tensor)]
    for index, tensor in enumerate(weights):
        is_last = index == len(weights) - 1
        previous = weights[index - 1] if index > 0 else None
        if _is_zeroed(tensor, previous, is_last):
            raise RequestError(
                f"Tensor {tensor.name} of {label} holds zeros in place of weights, as after a "
                "broken download; download the model again."
            )


def _may_be_zero(tensor: Tensor) -> bool:
    return any(word in tensor.name for word in _MAY_BE_ZERO)


def _is_zeroed(tensor: Tensor, previous: Tensor | None, is_last: bool) -> bool:
    if tensor.name.endswith("norm.weight") and not tensor.data.any():
        return True
    if tensor.name in _VOCABULARY_TABLES:
        is_suspect = _fraction_of_zero_rows(tensor) > _MOST_PADDING
    else:
        is_suspect = is_last and _ends_in_zeros(tensor)
    if not is_suspect:
        return False
    # A download breaks at any byte. Zeros that start just where a matrix does were put there.
    starts_inside = bool(tensor.data.any())
    starts_earlier = previous is not None and _ends_in_zeros(previous)
    return starts_inside or starts_earlier


def _ends_in_zeros(tensor: Tensor) -> bool:
    return not tensor.data.ravel()[-_SAMPLED_BYTES:].any()


def _fraction_of_zero_rows(tensor: Tensor) -> float:
    step = max(1, len(tensor.data) // _SAMPLED_ROWS)
    starts = tensor.data[::step, :_SAMPLED_BYTES]
    return float(np.mean(~starts.any(axis=1)))
