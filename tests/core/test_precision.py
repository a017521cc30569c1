"""How `fast` and `auto` choose and prepare their number formats."""

import errno
import json

import numpy as np
import pytest
from support import BERT, GPT2, INPUTS, TINY, cosines, edited, expected, read, texts, vectors

import tokenmill
from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.loading import ModelWeights
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.reference import ReferenceOps
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.precision.checks import EmbeddingCheck, PerplexityCheck
from tokenmill.reports.terminal import summary_lines
from tokenmill.system import cache


@pytest.fixture(autouse=True)
def _every_format(monkeypatch):
    """All formats work on every CPU, even where they are slower."""
    monkeypatch.setattr(target, "BYTES_ARE_FASTER", True)
    monkeypatch.setattr(target, "NARROW_IS_FASTER", True)


def arithmetic(output):
    return json.loads((output / "_manifest.json").read_text())["models"][0]["arithmetic"]


def fragile_bert(path, spread):
    """Its last matrix must cancel two large, equal halves of its input."""

    def twice(values):
        return np.concatenate([values, values])

    noise = np.random.default_rng(0).normal(0, spread, (32, 40))
    changes = {
        "blk.1.ffn_up.weight": twice,
        "blk.1.ffn_up.bias": twice,
        "blk.1.ffn_down.weight": lambda w: np.hstack([w + noise, -noise]),
    }
    return edited(path / "m.gguf", "bert", tensors=changes)


@pytest.mark.parametrize("spread", [0, 20])
def test_auto_keeps_eight_bits_only_where_they_are_accurate(tmp_path, spread):
    model, rows = fragile_bert(tmp_path, spread), texts(50)
    summary = tokenmill.embed(rows, model, tmp_path / "out")
    assert summary.precision == ("mixed" if spread else "fast")
    assert ("blk.1.ffn_down" in arithmetic(tmp_path / "out")["kept_high"]) == bool(spread)
    assert all(summary.accuracy[name] >= least for name, least in EmbeddingCheck.THRESHOLDS.items())
    right = tokenmill.load(model, precision="exact").embed(rows)
    assert cosines(vectors(read(tmp_path / "out")), right).mean() > 0.9995
    assert tokenmill.embed(["another corpus"], model).accuracy == summary.accuracy


def test_fast_narrows_only_what_the_check_allows(tmp_path, monkeypatch):
    def chosen(mean_cosine):
        monkeypatch.setattr(EmbeddingCheck, "THRESHOLDS", limits | {"mean_cosine": mean_cosine})
        tokenmill.embed(["a"], BERT, tmp_path / "out", precision="fast", overwrite=True)
        found = arithmetic(tmp_path / "out")
        assert (found["precision"], found["kept_high"]) == ("fast", [])
        return len(found["narrowed"]), found["accuracy"]["mean_cosine"]

    limits = dict.fromkeys(EmbeddingCheck.THRESHOLDS, 0)
    (every, rough), (none, fine) = chosen(0), chosen(1)
    some, between = chosen((rough + fine) / 2)
    assert none == 0 < some < every == 8
    assert between >= (rough + fine) / 2 > rough


def test_short_rows_and_single_tokens_keep_all_eight_bits(monkeypatch):
    monkeypatch.setattr(EmbeddingCheck, "THRESHOLDS", dict.fromkeys(EmbeddingCheck.THRESHOLDS, 0))
    rows = [list(range(5, 5 + length)) for length in (9, 8, 30, 1, 12)]

    def embed():
        model = tokenmill.load(BERT, precision="fast")
        np.testing.assert_array_equal(
            together := model.embed(rows), [model.embed([r])[0] for r in rows]
        )
        return together, np.vstack(model.embed(rows, pooling="none"))

    narrow, narrow_tokens = embed()
    monkeypatch.setattr(target, "NARROW_IS_FASTER", False)
    wide, wide_tokens = embed()
    assert (narrow == wide).all(axis=1).tolist() == [False, True, False, True, False]
    np.testing.assert_array_equal(narrow_tokens, wide_tokens)


def test_a_cpu_without_narrow_codes_can_finish_a_job_that_has_them(tmp_path, monkeypatch):
    rows, out = texts(20), tmp_path / "out"
    tokenmill.embed(rows, BERT, out, shard_rows=10)
    before = vectors(read(out))
    assert arithmetic(out)["narrowed"]
    (out / "part-0000000001.parquet").unlink()
    monkeypatch.setattr(target, "NARROW_IS_FASTER", False)
    assert tokenmill.embed(rows, BERT, out, shard_rows=10).shards_reused == 1
    assert cosines(vectors(read(out)), before).min() > 0.998


def test_fast_perplexity_reports_its_expected_error():
    summary = tokenmill.perplexity(texts(200), GPT2, precision="fast")
    right = tokenmill.perplexity(texts(200), GPT2, precision="exact").perplexity
    assert summary.accuracy["likelihood_kept"] >= PerplexityCheck.THRESHOLDS["likelihood_kept"]
    assert summary.perplexity == pytest.approx(right, rel=0.005)
    assert "expected to add 0." in "".join(summary_lines(summary))


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "nomic-bert"])
def test_the_first_product_is_looked_up_as_accurately_as_16_bits_compute_it(name):
    model, ids = open_model(TINY / name), expected(name)["long_ids"]
    embedding = model.transformer.input_embedding
    positions = np.arange(len(ids))
    rows = [ids, *(positions % table.shape[0] for table in embedding.tables[1:])]
    ops = CpuOps(ModelWeights(model).load(Arithmetic("fast")), np.int16)
    _, looked_up = ops.project_input(embedding, rows)
    right = ReferenceOps().project_input(embedding, rows)[1].values
    assert np.abs(looked_up - right).max() < 1e-3 * np.abs(right).max()


def test_a_full_disk_changes_no_bits(monkeypatch):
    def fetch(kind, *arguments, original=cache.fetch):
        if kind == "weights":
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(kind, *arguments)

    cached = tokenmill.load(BERT).embed(INPUTS["texts"])
    monkeypatch.setattr(cache, "fetch", fetch)
    np.testing.assert_array_equal(tokenmill.load(BERT).embed(INPUTS["texts"]), cached)
