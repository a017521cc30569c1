"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from tokenmill.core.backends.cuda import devices

HAS_GPU = devices.has_gpu() and not devices.is_interpreted()

if find_spec("triton") is None:
    collect_ignore_glob = ["*.py"]
elif not HAS_GPU:
    # Triton reads this as it defines each kernel.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import tokenmill.core.backends.cuda.backend  # noqa: F401


def pytest_itemcollected(item):
    is_ours = item.path.parent == Path(__file__).parent
    if HAS_GPU and is_ours and item.path.name != "test_gpu_compilation.py":
        item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    from checked_interpreter import CheckedInterpreter

    from tokenmill.core.backends.cuda import backend

    if HAS_GPU:
        return backend.open_runtime()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreter = CheckedInterpreter(monkeypatch)
    monkeypatch.setattr(backend, "open_runtime", lambda: interpreter)
    return interpreter
