"""Every kernel compiles for each kind of GPU, fits it, and uses its tensor cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

# The most shared memory that one program can have, from the CUDA programming guide.
SHARED_KIB = {80: 163, 89: 99, 90: 227}
KERNELS = ROOT / "tokenmill/core/backends/cuda/kernels"


def launched_kernels():
    source = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    return set(re.findall(r"runtime\.launch\(\s*(\w+)", source))


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile(capability):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    assert {variant["name"] for variant in variants} == launched_kernels()

    for variant in variants:
        assert variant["shared_bytes"] <= 1024 * SHARED_KIB[capability], variant
        if variant["name"] not in ("_linear", "_logits", "_attend"):
            continue
        operands = next(kind for kind in variant["types"] if kind != "*i32")
        tensor_cores = [word for word in variant["instructions"] if word.endswith("MMA")]
        if operands == "*fp32":  # tensor cores would round them
            assert not tensor_cores, variant
            continue
        assert tensor_cores, variant
        assert variant["spilled_bytes"] <= 64, variant
        if variant["name"] != "_attend":
            assert "LDGSTS" in variant["instructions"], variant  # loads overlap the products
            assert tensor_cores[0].endswith("GMMA") == (capability == 90), variant
