"""The most likely token at each position, on the CPU and in float64."""

import numpy as np
import pytest
from support import TINY

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.reference import ReferenceBackend
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.models.batch import Sequences


def top_tokens(backend_class, name, ids, targets):
    backend = backend_class([open_model(TINY / name)], [Arithmetic("exact")], 1)
    model = backend.transformers[0]

    def work(ops, batch, _):
        return ops.top_tokens(model.forward(ops, batch), model.language_head, targets)

    return backend.map(Sequences.of([ids]), work)[0]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_top_tokens_and_their_leads_equal_the_references(name):
    ids, targets = np.random.default_rng(0).integers(5, 352, (2, 200))
    right = top_tokens(ReferenceBackend, name, ids, targets)
    found = top_tokens(CpuBackend, name, ids, targets)
    assert right[:, 0].min() < 256 < right[:, 0].max()  # from both slices of the vocabulary
    np.testing.assert_array_equal(found[:, 0], right[:, 0])
    np.testing.assert_allclose(found[:, 1], right[:, 1], atol=1e-3)
    assert not top_tokens(CpuBackend, name, ids, right[:, 0].astype(int))[:, 1].any()
