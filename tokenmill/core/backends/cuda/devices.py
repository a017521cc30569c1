"""Find the GPUs that this process may use, or say why there are none.

It asks NVIDIA's driver, which applies CUDA_VISIBLE_DEVICES itself. None of these calls opens a
context, so they take no memory on a GPU.
"""

import ctypes
import gc
import os
import sys
from importlib import metadata
from typing import Any, NamedTuple

from tokenmill.errors import RequestError

# The extra's packages, with the start of their versions. torch may have brought others.
_TRITON = ("triton", "3.9.")
_CUPY = ("cupy-cuda12x", "14.")
_BINDINGS = ("cuda-bindings", "12.")
_OLDEST_CUDA = 12000  # 12.0. Its drivers, from 525, run what any CUDA 12 compiles
_OLDEST_CAPABILITY = 80
_NAME_BYTES = 256
_TRUE = ("1", "y", "yes", "on", "true")  # as Triton reads a variable


class Gpu(NamedTuple):
    name: str
    capability: int  # 80 for sm_80


def is_interpreted() -> bool:
    """Whether Triton's interpreter runs the kernels, on NumPy arrays and without a GPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in _TRUE


def require_gpu() -> None:
    """Raise a RequestError unless the CUDA back end can run in this process."""
    usable_gpus()


def has_gpu() -> bool:
    try:
        require_gpu()
    except RequestError:
        return False
    return True


def usable_gpus() -> list[Gpu]:
    """Every visible GPU, or a RequestError if there is none or one is too old."""
    _require_package(*_TRITON)
    if is_interpreted():
        return [Gpu("Triton's interpreter", _OLDEST_CAPABILITY)]
    _require_package(*_CUPY)
    _require_package(*_BINDINGS)
    gpus = _visible_gpus()
    if not gpus:
        raise _none_visible()
    for gpu in gpus:
        if gpu.capability < _OLDEST_CAPABILITY:
            raise RequestError(
                f"The GPU {gpu.name} is sm_{gpu.capability}, and --device cuda needs sm_80 "
                "(Ampere) or later; choose others with CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
    return gpus


def is_gpu_fault(error: BaseException) -> bool:
    """After most of these, every later call to the GPU from the same process fails too."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return False
    return isinstance(error, cupy.cuda.runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError)


def release_memory() -> None:
    """Give back what CuPy keeps of this process's earlier work, so that a worker can have it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and has_gpu():
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()


def _require_package(name: str, series: str) -> None:
    try:
        is_installed = metadata.version(name).startswith(series)
    except metadata.PackageNotFoundError:
        is_installed = False
    if not is_installed:
        raise RequestError(
            f"--device cuda needs {name} {series}x; on Linux, install tokenmill with its extra, "
            "as in pip install '.[cuda]'."
        )


def _require_driver() -> None:
    """This is far quicker than importing the bindings, on a machine that has none."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise RequestError(
            "--device cuda found no NVIDIA driver (libcuda.so.1); install one, start a container "
            "with --gpus all, or use --device cpu."
        ) from None


def _visible_gpus() -> list[Gpu]:
    _require_driver()
    from cuda.bindings import driver

    try:
        version = _result(driver.cuDriverGetVersion())
    except RuntimeError:  # the bindings need functions that came with CUDA 12
        raise _driver_too_old() from None
    if version < _OLDEST_CUDA:
        raise _driver_too_old()

    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    _check(status)
    attributes = driver.CUdevice_attribute
    major_attribute = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor_attribute = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    gpus = []
    for index in range(_result(driver.cuDeviceGetCount())):
        device = _result(driver.cuDeviceGet(index))
        name = _result(driver.cuDeviceGetName(_NAME_BYTES, device)).partition(b"\0")[0]
        major = _result(driver.cuDeviceGetAttribute(major_attribute, device))
        minor = _result(driver.cuDeviceGetAttribute(minor_attribute, device))
        gpus.append(Gpu(name.decode(errors="replace"), 10 * major + minor))
    return gpus


def _result(reply: tuple[Any, Any]) -> Any:
    status, value = reply
    _check(status)
    return value


def _check(status: Any) -> None:
    if status.name != "CUDA_SUCCESS":
        raise RequestError(
            f"The NVIDIA driver does not work ({status.name}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )


def _driver_too_old() -> RequestError:
    return RequestError(
        "The NVIDIA driver is too old for --device cuda; install version 525 or later, for CUDA 12."
    )


def _none_visible() -> RequestError:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return RequestError("--device cuda found no GPU; check nvidia-smi, or use --device cpu.")
    return RequestError(
        f"--device cuda found no GPU, with CUDA_VISIBLE_DEVICES={chosen!r}; change or unset "
        "that, or use --device cpu."
    )
