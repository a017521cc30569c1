"""Hashes of tokenmill's own files, for the keys of what they put in the cache."""

import hashlib
from functools import cache as memoize
from pathlib import Path

from tokenmill.version import __version__

_PACKAGE = Path(__file__).parent.parent

# Kernels take long to compile, so theirs is the short list. A test holds it to their imports.
_CONSTANTS = ("core/shapes.py", "core/backends/gelu.py")
KERNEL_SOURCES = ("core/backends/cpu/kernels/*.py", "core/machine_code.py", *_CONSTANTS)
WORD_KERNEL_SOURCES = ("core/text/words/kernels.py", "core/machine_code.py")
GPU_KERNEL_SOURCES = (
    "core/backends/cuda/kernels/*.py",
    "core/backends/cuda/compiler.py",
    *_CONSTANTS,
)
# Whatever runs a model may depend on any of these.
MODEL_SOURCES = ("core/**/*.py", "data/*.txt")


def source_files(patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))


@memoize
def source_hash(patterns: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in source_files(patterns):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def build_name() -> str:
    """Names the code that this process runs, since two builds may share a version number."""
    build = source_hash(("**/*.py", "data/*.txt"))
    return f"{__version__} (build {build[:12]})"
