"""The decorator that compiles a kernel, and what its machine code is cached under."""

from collections.abc import Callable
from functools import cache as memoize

from tokenmill.core.machine_code import COMPILER, P, R, cached_kernel
from tokenmill.system.code_hash import KERNEL_SOURCES, source_hash


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls, once for each number format, and cache it."""
    return cached_kernel(function, build_identity)


@memoize
def build_identity() -> tuple[object, ...]:
    """All that the kernels' machine code, and so their layouts and results, depend on."""
    return source_hash(KERNEL_SOURCES), COMPILER
