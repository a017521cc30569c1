"""Kernels against slow float64 twins, on seeded shapes that are no multiple of any tile."""

import math
import os
import platform
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import contents, write_gguf

import tokenmill
from tokenmill.core.batch import Batch, Tokens
from tokenmill.core.cpu import CpuOps
from tokenmill.core.gguf_file import GGUFFile, Tensor
from tokenmill.core.kernels import target
from tokenmill.core.models.parts import UNLIMITED, Heads, padded
from tokenmill.core.models.weights import Weights
from tokenmill.core.packing import Conditioning, PackedMatrix, read_rows

erf = np.vectorize(math.erf)
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
# An error's size relative to |x| |w|: a few steps of float32, of 14 bits, and of 7 bits.
ERRORS = {np.float32: 1e-6, np.int16: 1e-4, np.uint8: 6e-3, np.int8: 1e-2}


def layer(tmp_path, weight, bias, format, gated=False):
    metadata = {"general.architecture": "x", "x.embedding_length": 1}
    path = tmp_path / f"{len(os.listdir(tmp_path))}.gguf"
    write_gguf(path, metadata, {"w.weight": weight, "w.bias": bias})
    matrix = Weights(GGUFFile([path]), "x").linear("w", weight.shape[1], gated=gated)
    plain = Conditioning(np.zeros(matrix.inputs, np.float32), np.ones(matrix.inputs, np.float32))
    packed = PackedMatrix(matrix, format, plain if format().itemsize == 1 else None)
    ops = CpuOps({matrix: packed}, np.int16)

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
    ops = CpuOps({}, format)

    def attend(some):
        batch = Batch([Tokens(np.zeros(len(row), int), 0, len(row)) for row in some])
        return ops.attend(np.vstack(some), heads, batch, last=False)[:, : count * size].copy()

    found = attend(rows)
    right = np.vstack(
        [slow_attention(row[:, : (count + 2 * kv_count) * size], heads) for row in rows]
    )
    np.testing.assert_allclose(found, right, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(np.vstack([attend([row]) for row in rows]), found)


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
        "import sys, pytest; from tokenmill.core.kernels import target\n"
        f"assert target.NAME == {name!r}\n"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', '-k', 'not narrower', "
        f"{__file__!r}]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
