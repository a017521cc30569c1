"""Compile a function with numba, and keep its machine code in the cache."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import llvmlite
import numba
from llvmlite import binding
from numba.core import codegen, config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from tokenmill.system import cache

P = ParamSpec("P")
R = TypeVar("R")
Identity = Callable[[], object]  # of the sources that a function is compiled from

# What numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` select less than the host has.
CPU: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
COMPILER = (sys.version, numba.__version__, llvmlite.__version__, CPU, FEATURES)

# Kernels allocate nothing, so they run without numba's reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a helper into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def cached_kernel(function: Callable[P, R], identity: Identity) -> Callable[P, R]:
    """Compile a function that Python calls, once for each set of types that it is given."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _MachineCode(dispatcher, identity)
    return dispatcher


class _MachineCode(NullCache):  # type: ignore[misc]
    """Replaces numba's disk cache, which misses edits to helpers and trusts damaged files."""

    def __init__(self, dispatcher: Any, identity: Identity) -> None:
        self.dispatcher = dispatcher
        self.identity = identity

    def load_overload(self, signature: Any, context: Any) -> CompileResult:
        name = self.dispatcher.__name__
        compiled: CompileResult | None = None

        def build() -> bytes:
            nonlocal compiled
            compiled = self.dispatcher._compiler.compile(tuple(signature), None)
            return bytes(serialize.dumps(compiled._reduce()))

        key = (name, str(signature), self.identity(), COMPILER)
        code = cache.fetch_bytes("kernel", key, name, build)
        if compiled is not None:
            return compiled
        return CompileResult._rebuild(context, *pickle.loads(code))
