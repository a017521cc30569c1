"""An edit to any code or text that made a cache entry keeps that entry from being used."""

import ast
import shutil

import pytest
from support import BERT, ROOT

import tokenmill
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.compiler import build_identity
from tokenmill.system import cache, code_hash


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Returns a function that changes a file, in a copy of the package that keys are made from."""
    package = tmp_path / "tokenmill"
    shutil.copytree(ROOT / "tokenmill", package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code_hash, "_PACKAGE", package)

    def forget_hashes():
        code_hash.source_hash.cache_clear()
        build_identity.cache_clear()

    def append_to(name):
        with (package / name).open("a") as file:
            file.write("\n")
        forget_hashes()

    yield append_to
    forget_hashes()


def test_the_key_of_kernels_covers_all_that_they_import():
    hashed = code_hash.source_files(code_hash.KERNEL_SOURCES)
    imported = {
        node.module
        for path in hashed
        if path.name not in ("compiler.py", "machine_code.py")  # which import the cache too
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tokenmill")
    }
    outside_the_folder = {name for name in imported if "cpu.kernels" not in name}
    assert {name.split(".")[-1] for name in outside_the_folder} <= {path.stem for path in hashed}


@pytest.mark.parametrize("name", ["core/shapes.py", "core/backends/cpu/kernels/tile.py"])
def test_an_edit_changes_the_key_of_kernels(edit, name):
    before = build_identity()
    edit(name)
    assert build_identity() != before


@pytest.mark.parametrize(
    "name", ["core/backends/cpu/packing.py", "core/models/weights.py", "data/sample.txt"]
)
def test_an_edit_changes_the_keys_of_weights_and_choices(edit, monkeypatch, name):
    def keys_used():
        used = set()

        def fetch(kind, key, *arguments):
            if kind in ("weights", "calibration", "accuracy"):
                used.add((kind, repr(key)))
            return real_fetch(kind, key, *arguments)

        monkeypatch.setattr(cache, "fetch", fetch)
        tokenmill.load(BERT).embed("a text")
        return used

    real_fetch = cache.fetch
    monkeypatch.setattr(target, "BYTES_ARE_FASTER", True)
    before = keys_used()
    edit(name)
    assert {kind for kind, _ in before} == {"weights", "calibration", "accuracy"}
    assert not before & keys_used()
