"""Write GGUF files with the shapes of published models, and random weights, for timing."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int


QWEN3 = Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936)  # Qwen3-0.6B
NOMIC = Shape("nomic-bert", 12, 768, 3072, 12, 12, 64, 30_528)  # nomic-embed-text-v1.5
LLAMA3 = Shape("llama", 32, 4096, 14336, 32, 8, 128, 128_256)  # Llama-3-8B


def _tensors(s: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    encoder, queries, keys = s is NOMIC, s.heads * s.head, s.kv_heads * s.head
    norms = ["token_embd_norm" if encoder else "output_norm"]
    yield "token_embd.weight", (s.vocabulary, s.width)
    if s is not QWEN3:
        yield (
            ("token_types.weight", (2, s.width))
            if encoder
            else ("output.weight", (s.vocabulary, s.width))
        )
    for n in range(s.layers):
        outputs = (
            {"attn_qkv": 3 * queries}
            if encoder
            else {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        )
        for name, size in (outputs | {"ffn_gate": s.inner, "ffn_up": s.inner}).items():
            yield f"blk.{n}.{name}.weight", (size, s.width)
        yield f"blk.{n}.attn_output.weight", (s.width, queries)
        yield f"blk.{n}.ffn_down.weight", (s.width, s.inner)
        if s is QWEN3:
            yield from ((f"blk.{n}.attn_{side}_norm.weight", (s.head,)) for side in "qk")
        norms += [
            f"blk.{n}.{name}_norm"
            for name in (("attn_output", "layer_output") if encoder else ("attn", "ffn"))
        ]
    yield from (
        (f"{name}.{part}", (s.width,))
        for name in norms
        for part in ("weight", "bias")[: 1 + encoder]
    )


def _type(s: Shape, name: str, shape: tuple[int, ...]) -> Type:
    if len(shape) == 1 or "token_types" in name:
        return Type.F32
    if s is not LLAMA3:
        return Type.F16
    # As in Q4_K_M: more bits for the output, and for half of the value and down matrices.
    finer = name.startswith("output") or (
        ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2
    )
    return Type.Q6_K if finer else Type.Q4_K


def _values(
    name: str, shape: tuple[int, ...], kind: Type, random: np.random.Generator
) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    if kind in (Type.F32, Type.F16):
        return ((random.random(shape, np.float32) - 0.5) / 16).astype(
            kind.name.replace("F", "float")
        )
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = (
        random.integers(0, 2**63, shape[0] * shape[1] // 256 * size // 8)
        .view(np.uint8)
        .reshape(-1, size)
    )
    scales = blocks[:, :4] if kind == Type.Q4_K else blocks[:, -2:]
    scales[:] = np.float16([1e-4, 7.5e-4] if kind == Type.Q4_K else [1e-5]).view(np.uint8)
    return blocks


def write(s: Shape, path: Path, data: Path) -> Path:
    """The vocabulary is a public one from `data`, padded to the shape's size."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, random = gguf.GGUFWriter(path, s.architecture), np.random.default_rng(0)
    source = gguf.GGUFReader(
        data / f"vocab/ggml-vocab-{'bert-bge' if s is NOMIC else 'gpt-2'}.gguf"
    )
    for key, field in source.fields.items():
        value = field.contents()
        if key.endswith((".tokens", ".token_type")):
            value += [
                f"[PAD{i}]" if key.endswith("s") else 5 for i in range(len(value), s.vocabulary)
            ]
        if key.startswith("tokenizer."):
            writer.add_key_value(key, value, field.types[0])
    for key, value in {
        "context_length": 8192,
        "block_count": s.layers,
        "embedding_length": s.width,
        "feed_forward_length": s.inner,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
    }.items():
        writer.add_uint32(f"{s.architecture}.{key}", value)
    (writer.add_layer_norm_eps if s is NOMIC else writer.add_layer_norm_rms_eps)(1e-6)
    writer.add_causal_attention(s is not NOMIC)
    tensors = [(name, shape, _type(s, name, shape)) for name, shape in _tensors(s)]
    for name, shape, kind in tensors:
        raw = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, raw, np.dtype(np.uint8), int(np.prod(raw)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_values(*tensor, random))
    writer.close()
    return path
