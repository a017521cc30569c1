"""A new architecture is one file and one line of the registry."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from folders import ABSENT, change_file, changed_copy
from support import ROOT, TINY, expected

import tokenmill
from tokenmill import RequestError
from tokenmill.core import models
from tokenmill.core.checkpoint.folder import read_tensors
from tokenmill.core.checkpoint.model_file import open_model


def write_safetensors(path, tensors):
    header = {}
    data = b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


@pytest.fixture
def folder(tmp_path):
    """The tiny Qwen2, saved as the toy architecture saves a model."""
    config = json.loads((TINY / "qwen2/config.json").read_text())
    changes = {
        "model_type": "toy",
        "auto_map": {"AutoModel": "modeling_toy.ToyModel"},
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "hidden_size": ABSENT,
        "num_hidden_layers": ABSENT,
    }
    folder = changed_copy(tmp_path / "toy", "qwen2", {"config.json": changes})
    tensors = {"toy.step_count": np.ones(1, np.float32)}
    for name, tensor in read_tensors(TINY / "qwen2").items():
        values = tensor.floats()
        if name.endswith("norm.weight"):
            values = values - 1
        elif ".layers." in name:
            values = values.T
        tensors[name.replace("model.", "toy.").replace(".layers.", ".floors.")] = values
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with mock.patch.dict(models.ARCHITECTURES), mock.patch.dict(models.MODEL_TYPES):
        models.register("toy_architecture")
        yield


def test_a_registered_architecture_converts_and_runs(folder, registered):
    assert open_model(folder).transformer.architecture == "toy"
    right = expected("qwen2")
    rows = [right["long_ids"]]
    table = tokenmill.perplexity(rows, folder, precision="exact", per_token=True, workers=0).table
    (found,) = table["token_logprobs"].to_pylist()
    np.testing.assert_allclose(found, right["long_logprobs"], atol=1e-4, rtol=0)
    text = "The ferry left at 10."
    assert tokenmill.load(folder).tokenize(text) == tokenmill.load(TINY / "qwen2").tokenize(text)


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"wobble": True}, "wobble"), ({"auto_map": {"AutoModel": "other.Model"}}, "other.Model")],
)
def test_it_refuses_what_its_file_does_not_implement(folder, registered, changes, named):
    change_file(folder / "config.json", changes)
    with pytest.raises(RequestError, match=named):
        open_model(folder)


def test_without_its_line_it_is_refused(folder):
    change_file(folder / "config.json", {"auto_map": ABSENT})
    with pytest.raises(RequestError, match="architecture toy is not supported"):
        open_model(folder)


def test_the_shared_converter_names_no_architecture():
    core = ROOT / "tokenmill/core"
    paths = [*core.glob("checkpoint/**/*.py"), *core.glob("models/conversion/*.py")]
    # These hold the names that llama.cpp gives to vocabularies, and sentence-transformers to files.
    paths.remove(core / "checkpoint/convert/ggml_vocabulary.py")
    paths.remove(core / "checkpoint/convert/pipeline.py")
    for path in paths:
        quoted = set(re.findall(r'"([\w-]+)"', path.read_text()))
        assert quoted.isdisjoint([*models.ARCHITECTURES, *models.MODEL_TYPES]), path


def test_opening_a_gguf_loads_neither_the_converter_nor_the_hub():
    script = (
        "import sys; from tokenmill.core.checkpoint.model_file import open_model; "
        "open_model(sys.argv[1]).transformer; print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, TINY / "bert.gguf"], text=True)
    assert {"tokenmill.core.checkpoint.convert", "huggingface_hub"}.isdisjoint(printed.split())
