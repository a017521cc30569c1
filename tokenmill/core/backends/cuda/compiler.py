"""Compile a Triton kernel to machine code, and cache it. That needs no GPU and no C compiler."""

import tempfile
from typing import Any, NamedTuple

import msgspec
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenmill.core.backends.cuda.runtime import Kernel
from tokenmill.system import cache
from tokenmill.system.code_hash import GPU_KERNEL_SOURCES, source_hash

WARP_THREADS = 32
# Arrays of these types start on 16 bytes, which lets a kernel load vectors.
ALIGNED_TYPES = ("*fp32", "*fp16", "*i8")
# For these, Triton would use CUDA 13's assembler, whose code no driver before 580 can load.
_KNOWN_TO_CUDA_12 = (90, 100, 103, 120, 121)


class Variant(NamedTuple):
    """All that one kernel is compiled for. No size of a batch is part of it."""

    capability: int
    types: tuple[str | None, ...]  # of the arguments; None for one that is left out
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int


class MachineCode(NamedTuple):
    cubin: bytes
    shared_bytes: int


def machine_code(kernel: Kernel, variant: Variant) -> MachineCode:
    def build() -> bytes:
        return msgspec.msgpack.encode(_compile(kernel, variant))

    name = kernel.__name__
    key = (name, variant, source_hash(GPU_KERNEL_SOURCES), triton.__version__)
    stored = cache.fetch_bytes("kernel", key, f"{name}, sm_{variant.capability}", build)
    return msgspec.msgpack.decode(stored, type=MachineCode)


def _compile(kernel: Kernel, variant: Variant) -> MachineCode:
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    constants = dict(variant.constants)
    hints = {}
    for index, kind in enumerate(variant.types):
        name = kernel.arg_names[index]
        if kind is None:
            constants[name] = None
        else:
            signature[name] = kind
        if kind in ALIGNED_TYPES:
            hints[(index,)] = [["tt.divisibility", 16]]

    source = ASTSource(kernel, signature, constants, hints)
    target = GPUTarget("cuda", variant.capability, WARP_THREADS)
    # A compiler that fused products with sums might do so in only some rows of a tile.
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": False}
    with tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.nvidia.scope():
        # Triton's own cache is under the home folder, which a cluster's nodes may not have.
        knobs.cache.dir = folder
        if variant.capability in _KNOWN_TO_CUDA_12:
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
        compiled = triton.compile(source, target, options)
        assert compiled.metadata.global_scratch_size == 0  # launches provide none
        return MachineCode(compiled.asm["cubin"], compiled.metadata.shared)
