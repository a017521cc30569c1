"""Compile the kernels for one kind of GPU, without one: `compile_kernels.py 90 [MODEL...]`.

Models run through the real launch code, on a stand-in for CuPy that checks each launch against
the machine code and computes nothing. It prints a JSON record for each compiled variant.
"""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import gguf
import numpy as np
import triton

TINY = Path(__file__).parents[2] / "fixtures/tiny"
CAPABILITY = sys.argv[1]
# Together, these few reach every kernel. A model that is named runs at every precision.
RUNS = [(TINY / "mpnet", "fast"), (TINY / "gpt-oss", "high"), (TINY / "gemma3", "exact")]
if sys.argv[2:]:
    RUNS = list(itertools.product(sys.argv[2:], ("exact", "high", "fast")))
INSTRUCTIONS = ("HGMMA", "IGMMA", "HMMA", "IMMA", "LDGSTS")


class FakeArray(np.ndarray):
    def get(self, out=None, blocking=True):
        return np.array(self)


def new_array(shape, dtype):
    return np.zeros(shape, dtype).view(FakeArray)


def dump(option, path):
    command = [triton.knobs.nvidia.cuobjdump.path, option, path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class FakeFunction:
    def __init__(self, path, name):
        elf = dump("-elf", path)
        assert f".text.{name}" in elf
        assert re.search(r"toolkit=12|Tool Kit Version: 12", elf)  # CUDA 13 needs a new driver
        parameters = re.findall(r"Ordinal\s*:\s*(\w+)\s+Offset\s*:\s*\w+\s+Size\s*:\s*(\w+)", elf)
        sizes = {int(ordinal, 16): int(size, 16) for ordinal, size in parameters}
        self.parameter_sizes = [sizes[ordinal] for ordinal in range(len(sizes))]
        self.threads = int(re.search(r"EIATTR_REQNTID\n.*\n\s*Value:\s*(\w+)", elf)[1], 16)
        usage = dump("-res-usage", path)
        self.record = {
            "name": name,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
            "instructions": [],
        }
        if name in ("_linear", "_logits", "_attend"):
            code = dump("-sass", path)
            self.record["instructions"] = [word for word in INSTRUCTIONS if word in code]

    def __call__(self, grid, block, arguments, shared_mem):
        assert 0 < grid[0] < 2**31
        assert block == (self.threads,)
        assert shared_mem == self.max_dynamic_shared_size_bytes
        sizes = [8 if isinstance(value, FakeArray) else value.itemsize for value in arguments]
        assert sizes == self.parameter_sizes, (sizes, self.parameter_sizes)
        assert all(isinstance(value, FakeArray | np.generic) for value in arguments)


def install_fake_cupy():
    device = MagicMock(compute_capability=CAPABILITY, mem_info=(40 << 30, 40 << 30))
    cuda = MagicMock(Device=lambda index=0: device)
    cuda.runtime.CUDARuntimeError = cuda.driver.CUDADriverError = OSError
    sys.modules["cupyx"] = SimpleNamespace(empty_pinned=np.empty)
    sys.modules["cupy"] = SimpleNamespace(
        cuda=cuda,
        get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
        empty=new_array,
        zeros=new_array,
        asarray=lambda values, order: np.array(values, order=order).view(FakeArray),
        RawModule=lambda path: SimpleNamespace(get_function=lambda name: FakeFunction(path, name)),
    )
    FakeArray.set = lambda self, values: None


def run_models(gpu_backend):
    from tokenmill.core.arithmetic import Arithmetic
    from tokenmill.core.checkpoint.model_file import open_model
    from tokenmill.core.inference.pooling import pool, pooled_positions
    from tokenmill.core.inference.scoring import measure_windows
    from tokenmill.core.models.batch import Sequences

    sequences = Sequences.of([np.arange(5, 20), np.arange(5, 45)])
    for source, precision in RUNS:
        model = open_model(source)
        transformer = model.transformer
        backend = gpu_backend([model], [Arithmetic(precision)], 1)
        if transformer.output:
            measure_windows(backend, sequences.tokens, sequences.lengths // 2)
        else:
            pool(backend, transformer, pooled_positions(sequences, "mean"), "mean", [])


def run_large_shapes(runtime):
    """The tiles and tensor types that tiny models do not reach."""
    from tokenmill.core.backends.cuda.kernels import attention, dequantize, linear, logits, rows
    from tokenmill.core.backends.cuda.kernels.common import Scaled
    from tokenmill.core.models.parts import UNLIMITED, Heads, Norm

    def floats(*shape, dtype=np.float32):
        return new_array(shape, dtype)

    numbers = new_array(1, np.int32)
    for dtype in (np.float16, np.int8):
        x = linear.Operand(floats(1, 1024, dtype=dtype), floats(1) if dtype == np.int8 else None)
        panel = linear.Panel(0, floats(256, 1024, dtype=dtype), floats(256), floats(256))
        out = Scaled(floats(1, 256))
        linear.multiply(runtime, x, panel, out, addend=out)
        logits.compute_logits(
            runtime, x, panel, 256, 0.0, numbers, floats(1), reduced=dtype == np.float16
        )

    for size in (96, 256, 512):
        heads = Heads(2, 1, size, 1.0, UNLIMITED, 0)
        for dtype in (np.dtype(np.float16), np.dtype(np.float32)):
            qkv = floats(40, 4 * size, dtype=dtype)
            (plan,) = attention.plan_tiles(runtime, np.array([[0, 40, 0, 40]]), size, dtype)
            attention.attend(runtime, plan, Scaled(qkv), qkv, heads, None, None, qkv)

    wide = Scaled(floats(1, 8192))
    rows.normalize(runtime, wide, Norm(floats(2, 8192), 8192, 1e-5, False), floats(2, 8192), wide)
    for name in dequantize.TYPES:
        data = new_array((1, 1024), np.uint8)
        tensor = dequantize.RawTensor(data, gguf.GGMLQuantizationType[name], 256)
        dequantize.unpack_rows(runtime, tensor, numbers, floats(1, 256))


def main():
    install_fake_cupy()
    from tokenmill.core.backends.cuda import backend, loading

    backend.require_gpu = lambda: None
    loading.usable_gpus = lambda: ["a stand-in"]
    run_models(backend.CudaBackend)
    runtime = backend.open_runtime()
    run_large_shapes(runtime)
    assert "torch" not in sys.modules
    for (_, variant), (function, shared_bytes) in runtime._loaded.items():
        facts = {"types": variant.types, "threads": function.threads, "shared_bytes": shared_bytes}
        print(json.dumps(function.record | facts | dict(variant.constants)))


if __name__ == "__main__":
    main()
