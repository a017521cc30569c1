"""Paths to the fixtures, and helpers that several test files use."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pyarrow.parquet as pq

from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.gguf_file import GGUFFile, Strings

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "tiny"
BERT, LLAMA, GPT2 = (str(TINY / name) for name in ("bert", "llama", "gpt2"))
INPUTS = json.loads((TINY / "inputs.json").read_text("utf-8"))
SAMPLE = (ROOT / "tokenmill/data/sample.txt").read_text("utf-8").splitlines()
COMMAND = [sys.executable, "-m", "tokenmill"]


def expected(name):
    return np.load(TINY / name / "expected.npz")


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def cli_json(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def vectors(table):
    return np.array(table["embedding"].to_pylist(), np.float32)


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def texts(count, seed=0):
    """Distinct texts of varied length."""
    random, words = np.random.default_rng(seed), " ".join(SAMPLE).split()
    return [f"{i} " + " ".join(random.choice(words, random.integers(1, 20))) for i in range(count)]


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), "utf-8")
    return path


def write_rows(path, rows):
    """A row is a dict, or its text."""
    records = [row if isinstance(row, dict) else {"text": row} for row in rows]
    data = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    return path


def parts_of(out):
    """Each part's name, with the file that it is."""
    return {path.name: path.stat().st_ino for path in sorted(out.glob("part-*"))}


def read(output):
    return pq.read_table(output).replace_schema_metadata()


def write_gguf(path, metadata, tensors):
    """`tensors` maps names to floats, or to raw bytes with their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if isinstance(value, Strings | np.ndarray):
            value = value.decode() if isinstance(value, Strings) else value.tolist()
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        if isinstance(value, tuple):
            writer.add_tensor(name, value[0], raw_dtype=value[1])
        elif value is not None:
            writer.add_tensor(name, np.ascontiguousarray(value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def contents(name):
    file = GGUFFile([TINY / f"{name}.gguf"])
    return file.metadata, {n: t.floats().reshape(t.shape).copy() for n, t in file.tensors.items()}


def edited(path, name, metadata=(), tensors=()):
    """A copy of a tiny GGUF with these changes. None removes; a function changes a tensor."""
    old_metadata, old = contents(name)
    new = {
        key: value(old[key]) if callable(value) else value for key, value in dict(tensors).items()
    }
    return write_gguf(path, old_metadata | dict(metadata), old | new)


def with_every_expert_used(tmp_path, source):
    """Rounding can send a token to another expert, which would hide all smaller errors."""
    model = open_model(TINY / source)
    architecture = model.transformer.architecture
    experts = model.file.metadata.get(f"{architecture}.expert_count")
    if not experts:
        return TINY / source
    metadata = model.file.metadata | {f"{architecture}.expert_used_count": experts}
    tensors = {name: t.floats().reshape(t.shape) for name, t in model.file.tensors.items()}
    return write_gguf(tmp_path / "m.gguf", metadata, tensors)
