"""Kernels against slow float64 twins, on seeded shapes that are no multiple of any tile."""

import math
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import contents, write_gguf

import tokenmill
from tokenmill.core.backends.cpu.gptq import Gptq
from tokenmill.core.backends.cpu.kernels import gptq as gptq_kernels
from tokenmill.core.backends.cpu.kernels import linear, quantize, target
from tokenmill.core.backends.cpu.kernels.formats import NARROW_UNITS
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.packing import Conditioning, PackedMatrix, read_rows
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.gguf_file import GGUFFile, Tensor
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.parts import UNLIMITED, Heads, padded
from tokenmill.core.models.weights import Weights

erf = np.vectorize(math.erf)
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
# An error's size relative to |x| |w|: a few steps of float32, of 14 bits, and of 7 bits. Narrow
# codes have double steps in half their places, which is sqrt(2.5) times as much.
ERRORS = {np.float32: 1e-6, np.int16: 1e-4, np.uint8: 6e-3, np.int8: 6e-3 * math.sqrt(2.5)}


def layer(tmp_path, weight, bias, format, gated=False, samples=None):
    """With `samples` of its inputs, the weights are quantized by GPTQ."""
    metadata = {"general.architecture": "x", "x.embedding_length": 1}
    path = tmp_path / f"{len(os.listdir(tmp_path))}.gguf"
    write_gguf(path, metadata, {"w.weight": weight, "w.bias": bias})
    matrix = Weights(GGUFFile([path]), "x").linear("w", weight.shape[1], gated=gated)
    plain = Conditioning(np.zeros(matrix.inputs, np.float32), np.ones(matrix.inputs, np.float32))
    packed = PackedMatrix(matrix, format, plain if format().itemsize == 1 else None)
    ops = CpuOps({matrix: packed}, np.int16)
    if samples is not None:
        pieces = packed.packed_bytes(Gptq(samples, packed.input_channels, Scratch()).quantize_rows)
        packed.reside_in(np.frombuffer(bytearray().join(pieces), np.uint8))

    def apply(x, activation="identity"):
        wide = np.pad(x, ((0, 0), (0, matrix.inputs - x.shape[1]))).astype(np.float32)
        return ops.linear(wide, matrix, activation)[:, : matrix.width].copy()

    return apply


@pytest.mark.parametrize("format", ERRORS)
def test_linear_matches_float64_and_ignores_its_batch(tmp_path, format):
    random = np.random.default_rng(0)
    for rows, inputs, outputs in [
        (1, 1, 1),
        (7, 96, 65),
        (33, 312, 130),
        (300, 1600, 70),
        (5, 4100, 64),
    ]:
        x, weight, bias = (
            random.normal(size=s).astype(np.float32)
            for s in ((rows, inputs), (outputs, inputs), outputs)
        )
        x[rows // 2] = 0
        apply = layer(tmp_path, weight, bias, format)
        found, scale = apply(x), np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
        assert (
            np.abs(found - (x.astype(float) @ weight.T + bias)) <= ERRORS[format] * scale + 1e-6
        ).all()
        np.testing.assert_array_equal(apply(x[-1:]), found[-1:])


@pytest.mark.parametrize("format", [np.int16, np.uint8, np.int8])
@pytest.mark.parametrize("width", [64, 192, 65536])
def test_integer_sums_do_not_overflow_on_parallel_rows(tmp_path, format, width):
    random = np.random.default_rng(1)
    rows = np.array(
        [
            np.ones(width),
            -np.ones(width),
            random.choice([-1, 1], width),
            np.eye(1, width)[0],
            np.arange(width) < 8,
        ]
    )
    found = layer(tmp_path, rows, np.zeros(len(rows)), format)(rows)
    norms = np.linalg.norm(rows, axis=1)
    assert (np.abs(found - rows @ rows.T) <= 0.02 * np.outer(norms, norms)).all()


@pytest.mark.parametrize("format", [np.uint8, np.int8])
def test_byte_products_are_exact_on_whole_codes(format):
    random, get = np.random.default_rng(2), Scratch().get
    units = np.resize(NARROW_UNITS if format is np.int8 else 1, 320)
    x, w = (random.integers(-(127 // units), 127 // units + 1, (n, 320)) * units for n in (13, 64))
    x[0], x[1], w[0], w[1] = 2 * (127 // units * units, -(127 // units) * units)
    weights, terms = get("weights", 64, 320, format), np.zeros((3, 64), np.float32)
    terms[quantize.SCALE] = 1
    quantize.store_rows(w.astype(np.float32), weights)
    quantize.arrange_panels(weights, terms, panels := get("panels", 1, 64 * 80, np.int32))

    codes, row_terms = (
        get("codes", 13 + linear.SPARE_ROWS, 320, format),
        np.ones((2, 13 + linear.SPARE_ROWS), np.float32),
    )
    quantize.store_rows(x.astype(np.float32), codes)
    pairs = codes[:13].reshape(13, -1, 4, 4)  # [row, period, word, byte]
    products = pairs[:, :, 0].view(np.uint8).astype(int) * pairs[:, :, 1]
    row_terms.view(np.int32)[quantize.OFFSET, :13] = -products.sum(axis=(1, 2))
    out = get("out", 13, 64)
    linear.multiply(codes, row_terms, panels, terms[None], 0, 0, 0.0, 0, linear.STORE, out)
    np.testing.assert_array_equal(out, x @ w.T)


def test_the_factor_of_the_moments_matches_float64():
    samples = np.random.default_rng(3).normal(size=(77, 192)).astype(np.float32)
    factor = np.zeros((3, 192, 64), np.float32)
    gptq_kernels.factor_moments(samples.reshape(77, 3, 64).swapaxes(0, 1).copy(), 9.0, factor)
    right = np.linalg.cholesky(samples.astype(float).T @ samples + 9 * np.eye(192)).T
    np.testing.assert_allclose(np.triu(np.hstack(factor)), right, atol=1e-4)


def test_gptq_matches_a_slow_twin():
    random = np.random.default_rng(4)
    shares = np.triu(random.integers(-8, 9, (128, 128)) / 64, 1) + np.eye(128)  # sums are exact
    weights, units = random.integers(-2032, 2033, (128, 64)) / 16, np.repeat([1, 2], 64)
    right = weights.copy()
    for k in reversed(range(128)):
        wanted = weights[k] + shares[k, k + 1 :] @ (weights - right)[k + 1 :]
        right[k] = np.rint(wanted / units[k]).clip(-(127 // units[k]), 127 // units[k]) * units[k]
    found, shares, units, errors = (
        a.astype(np.float32) for a in (weights[None], shares, units, weights)
    )
    gptq_kernels.quantize_weights(found, shares, units, errors)
    np.testing.assert_array_equal(found[0], right)


@pytest.mark.parametrize("format", [np.uint8, np.int8])
def test_gptq_removes_most_of_the_weights_error_on_new_inputs(tmp_path, format):
    """Inputs lie in 16 directions of 256, so half of the error, the weights', can all but go."""
    random = np.random.default_rng(5)
    inputs = (random.normal(size=(600, 16)) @ random.normal(size=(16, 256))).astype(np.float32)
    weight = random.normal(size=(130, 256)).astype(np.float32)
    plain, with_gptq = (
        np.square(
            layer(tmp_path, weight, np.zeros(130), format, samples=samples)(inputs[300:])
            - inputs[300:].astype(float) @ weight.T
        ).mean()
        for samples in (None, inputs[:300])
    )
    assert with_gptq < 0.6 * plain


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(tmp_path, name):
    x = np.concatenate([np.linspace(-12, 12, 997), [-1e6, -90, 90, 1e6]]).astype(np.float32)[
        :, None
    ]
    right = ACTIVATIONS[name](x.astype(float))
    plain = layer(tmp_path, np.ones((1, 1)), np.zeros(1), np.float32)
    gated = layer(tmp_path, np.array([[1.0], [0.0]]), np.array([0.0, 2.0]), np.float32, gated=True)
    np.testing.assert_allclose(plain(x, name), right, atol=1e-6, rtol=1e-6)
    np.testing.assert_allclose(gated(x, name), 2 * right, atol=2e-6, rtol=1e-6)


def slow_attention(qkv, heads):
    q, k, v = np.split(
        qkv.astype(float).reshape(len(qkv), -1, heads.width).swapaxes(0, 1),
        [heads.count, heads.count + heads.kv_count],
    )
    k, v = (x.repeat(heads.count // heads.kv_count, axis=0) for x in (k, v))
    distance = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))
    scores = q @ k.swapaxes(1, 2) * heads.scale
    if heads.bias is not None:
        scores += heads.bias[:, distance.clip(-20, 20) + 20]
    odds = np.exp(scores) * ((distance <= heads.behind) & (-distance <= heads.ahead))
    sinks = 0 if heads.sinks is None else np.exp(heads.sinks)[:, None, None]
    return (odds / (odds.sum(-1, keepdims=True) + sinks) @ v).swapaxes(0, 1).reshape(len(qkv), -1)


def attend(rows, heads, format, source_format=None):
    ops = CpuOps({"qkv": SimpleNamespace(format=source_format)}, format)
    batch = Batch(Sequences.of([np.zeros(len(row), int) for row in rows]))
    found = ops.attend(np.vstack(rows), "qkv", heads, batch, wanted_only=False)
    return found[:, : heads.count * heads.size].copy()


@pytest.mark.parametrize(("format", "tolerance"), [(np.float32, 1e-5), (np.int16, 3e-3)])
@pytest.mark.parametrize("seed", range(12))
def test_attention_matches_float64_and_ignores_its_batch(format, tolerance, seed):
    random = np.random.default_rng(seed)
    behind, ahead = [(UNLIMITED, UNLIMITED), (UNLIMITED, 0), (5, 0), (140, 0), (3, 3), (130, 130)][
        seed % 6
    ]
    size, kv_count = int(random.choice([32, 64, 96])), int(random.integers(1, 3))
    count = kv_count * int(random.integers(1, 4))
    bias = random.normal(size=(count, 41)).astype(np.float32) if seed % 4 == 1 else None
    sinks = random.normal(size=count).astype(np.float32) if seed > 6 else None
    heads = Heads(count, kv_count, size, size**-0.5, behind, ahead, bias, sinks)
    lengths = [1, 2, 15, 16, 17, 33, 128, 129, int(random.integers(260, 450))]
    rows = [
        random.normal(size=(n, padded((count + 2 * kv_count) * size))).astype(np.float32)
        for n in lengths
    ]
    found = attend(rows, heads, format)
    right = np.vstack(
        [slow_attention(row[:, : (count + 2 * kv_count) * size], heads) for row in rows]
    )
    np.testing.assert_allclose(found, right, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(np.vstack([attend([row], heads, format) for row in rows]), found)


@pytest.mark.parametrize(("size", "reach"), [(32, UNLIMITED), (32, 9), (64, UNLIMITED), (64, 130)])
def test_byte_scores_match_float64_whatever_the_keys_share(size, reach):
    random = np.random.default_rng(size + reach)
    bias = random.normal(size=(2, 41)).astype(np.float32) if reach == 130 else None
    heads = Heads(2, 2, size, size**-0.5, reach, reach, bias)
    rows = [random.normal(size=(n, 6 * size)).astype(np.float32) for n in (1, 7, 17, 129, 300)]
    for row in rows:
        row[:, 2 * size : 4 * size] += random.normal(0, 50, 2 * size)
    found = attend(rows, heads, np.int16, source_format=np.int8)
    errors = found - np.vstack([slow_attention(row, heads) for row in rows])
    # Steps of 4 / 127 on both sides put 0.013 on each score, and so on each probability.
    assert 1e-4 < np.linalg.norm(errors) / np.linalg.norm(found) < 0.013
    singly = [attend([row], heads, np.int16, source_format=np.int8) for row in rows]
    np.testing.assert_array_equal(np.vstack(singly), found)


def test_paired_mixing_does_not_overflow_on_one_large_value():
    heads, row = Heads(1, 1, 32, 1.0, UNLIMITED, UNLIMITED), np.zeros((128, 96), np.float32)
    row[:32, 64:] = np.eye(32) * 1000  # equal scores give every key the largest probability
    np.testing.assert_allclose(attend([row], heads, np.int16), 1000 / 128, rtol=1e-4)


READABLE = [Type.F32, Type.F16, *gguf.quants._type_traits]


@pytest.mark.parametrize("type", READABLE, ids=lambda type: type.name)
def test_every_tensor_type_unpacks_as_the_gguf_package_does(type):
    block, size = gguf.GGML_QUANT_SIZES[type]
    raw = np.random.default_rng(0).integers(0, 256, (200, 512 // block * size), np.uint8)
    order, out = np.arange(200)[::-1].copy(), np.zeros((200, 512), np.float32)
    with np.errstate(all="ignore"):
        read_rows(Tensor("t", (200, 512), type, raw), order, np.arange(200), out)
        np.testing.assert_array_equal(out, gguf.quants.dequantize(raw, type)[order])


def test_a_quantised_file_equals_its_dequantised_twin(tmp_path):
    metadata, tensors = contents("qwen3")
    raw = {
        n: (gguf.quants.quantize(t, Type.Q5_1), Type.Q5_1)
        for n, t in tensors.items()
        if t.ndim == 2 and t.shape[1] % 32 == 0
    }
    floats = {name: gguf.quants.dequantize(*pair) for name, pair in raw.items()}
    models = [
        write_gguf(tmp_path / f"{i}.gguf", metadata, tensors | own)
        for i, own in enumerate((raw, floats))
    ]
    first, second = (tokenmill.load(model).perplexity("the ferry left") for model in models)
    assert first == second


NARROWER = {
    "avx2": ("haswell", "+avx,+avx2,+fma", {"+avx2", "+fma"}),
    "avx2-vnni": ("alderlake", "+avx,+avx2,+fma,+avxvnni", {"+avxvnni"}),
    "avx512": ("skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw", {"+avx512bw"}),
    "avx512-vnni": ("cascadelake", "+avx2,+fma,+avx512f,+avx512bw,+avx512vnni", {"+avx512vnni"}),
    "generic": ("x86-64", "", set()),
}


@pytest.mark.parametrize("name", NARROWER)
def test_narrower_instruction_sets(name):
    cpu, features, needed = NARROWER[name]
    if platform.machine() != "x86_64" or not needed <= set(target.FEATURES.split(",")):
        pytest.skip(f"this CPU cannot run {name}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    script = (
        "import sys, pytest; from tokenmill.core.backends.cpu.kernels import target\n"
        f"assert target.NAME == {name!r}\n"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', '-k', 'not narrower', "
        f"{__file__!r}]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
