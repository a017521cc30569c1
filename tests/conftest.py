import os
from pathlib import Path

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless TOKENMILL_CACHE names one to reuse."""
    os.environ.setdefault("TOKENMILL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data():
    if not (folder := os.environ.get("TOKENMILL_TEST_DATA")):
        pytest.skip("TOKENMILL_TEST_DATA is not set")
    return Path(folder)
