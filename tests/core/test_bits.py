"""Results keep their bits for as long as the arithmetic keeps its version."""

import json
import subprocess
import sys

import pytest
from support import FIXTURES

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.backends.cpu.kernels import target


@pytest.mark.skipif(not target.AVX2, reason="the recorded bits are those of AVX2")
def test_bits_change_only_with_the_arithmetic_version():
    recorded = json.loads((FIXTURES / "bits.json").read_text())
    printed = subprocess.check_output([sys.executable, FIXTURES / "make_bits.py"], text=True)
    assert json.loads(printed) == recorded[str(ARITHMETIC_VERSION)], "see make_bits.py"
