"""How CuPy's own errors are read. Its device and stream are stood in for, so this needs no GPU."""

from unittest.mock import MagicMock

import cupy
import numpy as np
import pytest

from tokenmill.core.backends.cuda.cupy_runtime import CupyRuntime


@pytest.mark.parametrize(("status", "raised"), [(2, MemoryError), (700, RuntimeError)])
def test_only_the_drivers_lack_of_memory_is_retried(monkeypatch, status, raised):
    error = cupy.cuda.runtime.CUDARuntimeError(status)
    pool = MagicMock()
    monkeypatch.setattr(cupy.cuda, "Device", MagicMock())
    monkeypatch.setattr(cupy.cuda, "Stream", MagicMock())
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(cupy, "asarray", MagicMock(side_effect=error))
    with pytest.raises(raised):
        CupyRuntime().upload(np.zeros(1))
    assert pool.free_all_blocks.called == (raised is MemoryError)
    cupy.cuda.Device.assert_called_with(0)
