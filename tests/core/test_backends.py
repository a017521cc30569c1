"""The CPU's back end against the float64 one, and models against the rules of `Ops`."""

import numpy as np
import pytest
from support import INPUTS, TINY, edited, expected, vectors

import tokenmill
from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import BACKENDS
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.reference import Opaque, ReferenceBackend, ReferenceOps
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import pool, pooled_positions
from tokenmill.core.inference.scoring import measure_windows
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.ragged import Ragged

MODELS = sorted(path.name for path in TINY.iterdir() if path.is_dir())
DECODERS = [name for name in MODELS if "long_logprobs" in expected(name)]


def random_rows(model):
    random = np.random.default_rng(0)
    return [random.integers(5, model.vocabulary_size, length) for length in (2, 17, 40)]


def pooled(backend, pooling):
    transformer = backend.transformers[0]
    sequences = pooled_positions(Sequences.of(random_rows(backend.models[0])), pooling)
    head = transformer.classifier or transformer.dense
    return pool(backend, transformer, sequences, pooling, head)


def measured(backend):
    windows = Ragged.of(random_rows(backend.models[0]))
    return measure_windows(backend, windows, windows.lengths // 2)


def opened(backend, *sources):
    models = [open_model(source) for source in sources]
    return backend(models, [Arithmetic("exact")] * len(models), 1)


@pytest.mark.parametrize("pooling", ["mean", "max", "cls", "last"])
@pytest.mark.parametrize("name", MODELS)
def test_pooled_vectors_and_heads_equal_the_references(name, pooling):
    right = pooled(opened(ReferenceBackend, TINY / name), pooling)
    np.testing.assert_allclose(pooled(opened(CpuBackend, TINY / name), pooling), right, atol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_the_references_nll_is_the_originals(name):
    window = Ragged.of([expected(name)["long_ids"]])
    found = measure_windows(opened(ReferenceBackend, TINY / name), window, window.lengths - 1)
    np.testing.assert_allclose(-found.ravel(), expected(name)["long_logprobs"], atol=1e-4)


def test_a_comparison_equals_the_references(tmp_path):
    blurred = edited(tmp_path / "m.gguf", "llama", tensors={"output.weight": lambda w: w.round(1)})
    sources = [TINY / "llama", blurred, TINY / "llama.gguf"]
    right = measured(opened(ReferenceBackend, *sources))
    assert right[:, 1, 1].min() > 1e-4
    np.testing.assert_allclose(measured(opened(CpuBackend, *sources)), right, atol=1e-4)


class ForgetfulOps:
    """The reference's operations, which turn each result into NaN as soon as `Ops` allows."""

    def __init__(self):
        self._ops = ReferenceOps()
        self._results = {}

    def __getattr__(self, name):
        return lambda *arguments, **options: self._run(name, arguments, options)

    def _run(self, name, arguments, options):
        result = getattr(self._ops, name)(*arguments, **options)
        if name in ("lookup", "project_input"):
            self._forget(*self._results)
        if name in ("experts", "nll", "compare_logits"):
            self._forget("linear")
        changed = arguments[0] if name in ("rope", "add") else options.get("add_to")
        if changed:
            changed.values[:] = result.values
            return changed
        if name == "project_input":
            self._results["norm"], self._results["linear"] = result
        elif isinstance(result, Opaque) and name != "copy":
            self._forget(name)
            self._results[name] = result
        return result.copy() if isinstance(result, np.ndarray) else result

    def _forget(self, *names):
        for name in names:
            if name in self._results:
                self._results.pop(name).values[:] = np.nan


class ForgetfulBackend(ReferenceBackend):
    def _map(self, sequences, work, bits):
        return [work(ForgetfulOps(), Batch(sequences), slice(0, len(sequences)))]


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("name", MODELS)
def test_no_model_uses_a_result_after_its_time(name, pooling):
    right = pooled(opened(ReferenceBackend, TINY / name), pooling)
    np.testing.assert_array_equal(pooled(opened(ForgetfulBackend, TINY / name), pooling), right)


def test_a_comparison_keeps_the_first_models_result_while_the_second_runs():
    sources = [TINY / "llama", TINY / "llama.gguf"]
    found = measured(opened(ForgetfulBackend, *sources))
    assert np.isfinite(found).all()


def test_a_registered_back_end_is_a_device(monkeypatch):
    def counted(backend, *arguments, original=ReferenceBackend._map):
        calls.append(backend)
        return original(backend, *arguments)

    calls = []
    monkeypatch.setattr(ReferenceBackend, "_map", counted)
    monkeypatch.setitem(BACKENDS, "float64", "tokenmill.core.backends.reference:ReferenceBackend")
    summary = tokenmill.embed(INPUTS["texts"], TINY / "bert", device="float64", workers=0)
    assert calls
    np.testing.assert_allclose(vectors(summary.table), expected("bert")["vectors"], atol=2e-5)
