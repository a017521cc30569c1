"""Each operation against the float64 back end, on shapes that tiny models do not have."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tokenmill.core.backends.calibration import Conditioning
from tokenmill.core.backends.cuda import packing
from tokenmill.core.backends.cuda.devices import is_interpreted
from tokenmill.core.backends.cuda.memory import Copies
from tokenmill.core.backends.cuda.ops import CudaOps, DeviceRows
from tokenmill.core.backends.cuda.packing import MatrixSource, PackedMatrix
from tokenmill.core.backends.reference import ACTIVATIONS, Opaque, ReferenceOps
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.parts import (
    UNLIMITED,
    Expert,
    Heads,
    LanguageHead,
    Matrix,
    Mixture,
    Norm,
)
from tokenmill.core.models.weights import pad_indices
from tokenmill.core.ragged import Ragged

REFERENCE = ReferenceOps()
# Relative to a row's length. Each is a few of the format's rounding steps.
ERRORS = {np.float32: 2e-6, np.float16: 1e-3, np.int8: 2e-2}


@pytest.fixture
def ops(runtime):
    return CudaOps(Copies(runtime), {}, is_exact=False)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def random_matrix(random, outputs, inputs, **kind):
    weights = random.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
    tensor = Tensor("w", weights.shape, Type.F32, weights.view(np.uint8))
    rows = pad_indices(np.arange(outputs))
    bias = (random.normal(size=len(rows)) * (rows >= 0)).astype(np.float32)
    return Matrix("w", (tensor,), rows, None, bias, outputs, **kind)


def pack(ops, matrix, format=np.float32):
    conditioning = None
    if format is np.int8:
        channels = np.linspace(0.8, 1.25, matrix.inputs, dtype=np.float32)
        conditioning = Conditioning(mean=channels - 1, gain=channels)
    ops.packed[matrix] = PackedMatrix(MatrixSource(matrix, ops.copies), format, conditioning)
    ops.packed[matrix].reside()
    return matrix


def on_both(ops, values, dtype=np.float32):
    """For the GPU, and for the reference."""
    values = values.astype(dtype)
    bound = 20000.0 if dtype == np.float16 else None  # whose scale is 1
    return DeviceRows(ops.runtime.upload(values), bound), Opaque(values.astype(np.float64))


def assert_close(ops, found, right, error):
    found = ops.to_host(found, right.values.shape[1])
    assert found.shape == right.values.shape
    lengths = np.linalg.norm(right.values, axis=1)
    assert (np.linalg.norm(found - right.values, axis=1) <= error * lengths).all()


def batch_of(lengths, first=0, last=None):
    lengths = np.array(lengths)
    tokens = Ragged.with_lengths(np.zeros(lengths.sum(), np.int32), lengths)
    return Batch(
        Sequences(tokens, first + 0 * lengths, lengths if last is None else np.array(last))
    )


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("gated", [False, True])
def test_products_of_several_tiles_and_panels(ops, random, monkeypatch, format, gated):
    monkeypatch.setattr(packing, "PANEL_OUTPUTS", 192)
    matrix = pack(ops, random_matrix(random, 384, 128, gated=gated), format)
    x, exact_x = on_both(ops, random.normal(size=(131, 128)))
    residual, exact_residual = on_both(ops, random.normal(size=(131, 192 if gated else 384)))
    right = REFERENCE.linear(exact_x, matrix, "silu", exact_residual)
    assert_close(ops, ops.linear(x, matrix, "silu", residual), right, ERRORS[format])


@pytest.mark.parametrize("format", [np.float16, np.int8])
def test_hoppers_wide_tile(ops, random, format):
    if is_interpreted():
        ops.runtime.capability = 90
    matrix = pack(ops, random_matrix(random, 256, 1024, logits=True), format)
    x, exact_x = on_both(ops, random.normal(size=(5, 1024)))
    targets = np.array([0, 100, 128, 200, 255])
    head = LanguageHead(matrix, 0.0)
    right = REFERENCE.nll(exact_x, head, targets)
    np.testing.assert_allclose(ops.nll(x, head, targets), right, atol=2 * ERRORS[format])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(ops, name):
    identity = np.eye(64, dtype=np.float32)
    tensor = Tensor("w", identity.shape, Type.F32, identity.view(np.uint8))
    matrix = pack(ops, Matrix("w", (tensor,), np.arange(64), None, np.zeros(64, np.float32), 64))
    sizes = np.concatenate([np.linspace(0, 9, 256), np.geomspace(9, 1e12, 64)])
    x, exact_x = on_both(ops, np.concatenate([sizes, -sizes]).reshape(-1, 64))
    found = ops.to_host(ops.linear(x, matrix, name), 64)
    right = REFERENCE.linear(exact_x, matrix, name).values
    np.testing.assert_allclose(found, right, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("gated", [False, True])
def test_the_input_that_makes_a_result_largest_does_not_overflow(ops, random, gated):
    matrix = random_matrix(random, 128, 64, gated=gated)
    weights = matrix.tensors[0].data.view(np.float32)
    weights[32] = weights[0]  # under a gate, both factors are then largest at once
    pack(ops, matrix, np.float16)
    affine = (random.normal(size=(2, 64)) * [[1e5], [1e3]]).astype(np.float32)
    norm = Norm(affine, 64, 0.0, centre=False)
    x, exact_x = on_both(ops, weights * affine[0])  # each row lies along one output's weights
    found = ops.linear(ops.norm(x, norm), matrix, "relu")
    assert found.values.dtype == np.float16
    right = REFERENCE.linear(REFERENCE.norm(exact_x, norm), matrix, "relu")
    assert 1e5 < right.values.max() <= found.bound < 3 * right.values.max()
    assert_close(ops, found, right, 5 * ERRORS[np.float16])


SHAPES = {
    "plain": {"size": 32, "behind": UNLIMITED, "ahead": UNLIMITED},
    "causal, 96 wide": {"size": 96, "behind": UNLIMITED, "ahead": 0},
    "window and sinks": {"size": 64, "behind": 20, "ahead": 0, "sinks": np.array([3.0, -2.0])},
    "window and bias": {"size": 32, "behind": 9, "ahead": 9, "bias": np.cos(np.arange(22.0))},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention(ops, random, shape, dtype):
    settings = dict(SHAPES[shape])
    if "bias" in settings:
        settings["bias"] = settings["bias"].reshape(2, 11)
    heads = Heads(count=2, kv_count=1, scale=0.2, **settings)
    batch = batch_of([1, 32, 135, 33], first=np.array([0, 5, 60, 0]), last=[1, 32, 130, 1])
    qkv, exact_qkv = on_both(ops, random.normal(size=(201, 4 * heads.width)), dtype)
    for wanted_only in (False, True):
        right = REFERENCE.attend(exact_qkv, None, heads, batch, wanted_only)
        assert_close(ops, ops.attend(qkv, None, heads, batch, wanted_only), right, ERRORS[dtype])


def test_small_odds_beside_a_large_one_still_count(ops):
    """They are under float16's smallest number, and their values are far larger."""
    rows = np.zeros((64, 128))
    rows[:, 0] = 1
    rows[0, 32] = 18
    rows[1:, 64] = 10000
    heads = Heads(1, 1, 32, 1.0, UNLIMITED, UNLIMITED)
    qkv, exact_qkv = on_both(ops, rows, np.float16)
    right = REFERENCE.attend(exact_qkv, None, heads, batch_of([64]), False)
    assert_close(ops, ops.attend(qkv, None, heads, batch_of([64]), False), right, 0.02)


@pytest.mark.parametrize("normed", [False, True])
def test_rope_of_heads_whose_half_is_no_power_of_two(ops, random, normed):
    heads = Heads(2, 1, 96, 1.0, UNLIMITED, 0)
    norm = Norm(random.normal(size=(3, 96)), 96, 1e-6, centre=False) if normed else None
    table = random.normal(size=(7, 96)).astype(np.float32)
    rows = random.integers(0, 7, 19)
    qkv, exact_qkv = on_both(ops, random.normal(size=(19, 384)))
    right = REFERENCE.rope(exact_qkv, heads, table, rows, norm).values[:, :288]
    assert_close(ops, ops.rope(qkv, heads, table, rows, norm).rotated, Opaque(right), 1e-6)


@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_logits_are_folded_over_panels(ops, random, monkeypatch, softcap):
    monkeypatch.setattr(packing, "PANEL_OUTPUTS", 128)
    heads = []
    hidden = []
    for inputs in (64, 128):
        matrix = pack(ops, random_matrix(random, 300, inputs, logits=not softcap))
        heads.append(LanguageHead(matrix, softcap))
        hidden.append(on_both(ops, random.normal(0, 3, (7, inputs))))
    heads.append(heads[0])
    hidden.append(hidden[0])
    ours, exact = zip(*hidden, strict=True)
    targets = np.array([0, 63, 64, 127, 128, 256, 299])
    right = REFERENCE.compare_logits(exact, heads, targets)
    np.testing.assert_allclose(ops.compare_logits(ours, heads, targets), right, atol=1e-5)
    np.testing.assert_allclose(ops.nll(ours[0], heads[0], targets), right[:, 0, 0], atol=1e-5)

    tops = REFERENCE.top_tokens(exact[0], heads[0], targets)
    np.testing.assert_allclose(ops.top_tokens(ours[0], heads[0], targets), tops, atol=1e-5)
    assert not ops.top_tokens(ours[0], heads[0], tops[:, 0].astype(int))[:, 1].any()


@pytest.mark.parametrize("largest", [False, True])
def test_pooling(ops, random, largest):
    batch = batch_of([1, 16, 37])
    x, exact_x = on_both(ops, random.normal(-3, 1, (54, 128)))
    assert_close(ops, ops.pool(x, batch, largest), REFERENCE.pool(exact_x, batch, largest), 1e-6)
    right = REFERENCE.mean_squares(exact_x, batch)
    np.testing.assert_allclose(ops.mean_squares(x, batch), right, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_nan_stays_in_its_row_and_is_never_dropped(ops, random):
    values = random.normal(size=(3, 64))
    values[1, 5] = np.nan
    x, _ = on_both(ops, values)
    batch = batch_of([1, 1, 1])
    results = [ops.pool(x, batch, largest=True)]
    for format in ERRORS:
        results.append(ops.linear(x, pack(ops, random_matrix(random, 64, 64), format), "relu"))
    router = pack(ops, random_matrix(random, 2, 64, exact=True))
    square = pack(ops, random_matrix(random, 64, 64))
    mixture = Mixture(router, (Expert(square, "relu", square),) * 2, 1, True, None)
    results.append(ops.experts(x, mixture, on_both(ops, np.zeros((3, 64)))[0]))
    for result in results:
        assert np.isnan(ops.to_host(result, 64)).any(axis=1).tolist() == [False, True, False]


READABLE = [Type.F32, Type.F16, *gguf.quants._type_traits]


@pytest.mark.parametrize("type", READABLE, ids=lambda type: type.name)
def test_every_tensor_type_unpacks_as_the_gguf_package_does(ops, random, type):
    block, size = gguf.GGML_QUANT_SIZES[type]
    raw = random.integers(0, 256, (16, 512 // block * size), np.uint8)
    order = np.arange(16)[::-1].copy()
    with np.errstate(all="ignore"):
        found = ops.to_host(ops.lookup([Tensor("t", (16, 512), type, raw)], [order]), 512)
        np.testing.assert_array_equal(found, gguf.quants.dequantize(raw, type)[order])
