"""What runs a model's operations. A back end is imported only when it is used."""

import pkgutil
from collections.abc import Sequence

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import ModelFile

GPU = "cuda"
# By the name that --device takes.
BACKENDS = {
    "cpu": "tokenmill.core.backends.cpu.backend:CpuBackend",
    GPU: "tokenmill.core.backends.cuda.backend:CudaBackend",
}


def backend_class(device: str) -> type[Backend]:
    return pkgutil.resolve_name(BACKENDS[device])


def open_backend(
    device: str, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
) -> Backend:
    return backend_class(device)(models, arithmetic, threads)
