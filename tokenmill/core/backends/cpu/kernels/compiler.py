"""The two decorators that compile kernels, and the cache of their machine code."""

import pickle
import sys
from collections.abc import Callable
from functools import cache as memoize
from typing import Any, ParamSpec, TypeVar

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from tokenmill.core.backends.cpu.kernels import target
from tokenmill.system import cache
from tokenmill.system.code_hash import KERNEL_SOURCES, source_hash

P = ParamSpec("P")
R = TypeVar("R")

# Kernels allocate nothing, so they run without numba's reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a helper into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls, once for each number format, and cache it."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _MachineCode(dispatcher)
    return dispatcher


@memoize
def build_identity() -> tuple[object, ...]:
    """All that the kernels' machine code, and so their layouts and results, depend on."""
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    return source_hash(KERNEL_SOURCES), versions, target.CPU, target.FEATURES


class _MachineCode(NullCache):
    """Replaces numba's disk cache, which misses edits to helpers and trusts damaged files."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> CompileResult:
        name = self.dispatcher.__name__
        compiled: CompileResult | None = None

        def build() -> bytes:
            nonlocal compiled
            compiled = self.dispatcher._compiler.compile(tuple(signature), None)
            return bytes(serialize.dumps(compiled._reduce()))

        key = (name, str(signature), build_identity())
        code = cache.fetch_bytes("kernel", key, name, build)
        if compiled is not None:
            return compiled
        return CompileResult._rebuild(context, *pickle.loads(code))
