import os
from pathlib import Path

import pytest

from tokenmill.core.backends.cuda import devices

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)

# These go first, or one process would be left alone with a long file at the end. The first needs
# none of the CPU's kernels, so it does not wait for the other process to compile them.
SLOW_FILES = [
    "test_gpu_compilation.py",
    "test_published_models.py",
    "test_gpu_backend.py",
    "test_ray.py",
    "test_kernels.py",
    "test_options.py",
    "test_cluster.py",
    "test_gpu_operations.py",
    "test_architectures.py",
    "test_memory.py",
]


def pytest_xdist_auto_num_workers(config):
    """The whole suite runs in two processes, and files that are named run in this one."""
    return 0 if config.args_source == pytest.Config.ArgsSource.ARGS else 2


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (devices.is_interpreted() or not devices.has_gpu()):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless TOKENMILL_CACHE names one to reuse."""
    os.environ.setdefault("TOKENMILL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data():
    if not (folder := os.environ.get("TOKENMILL_TEST_DATA")):
        pytest.skip("TOKENMILL_TEST_DATA is not set")
    return Path(folder)
