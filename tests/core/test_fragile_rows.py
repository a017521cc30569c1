"""Rows that 8 bits would spoil get 16, whatever other rows they come with."""

import itertools
import json

import numpy as np
import pytest
from support import BERT, GPT2, SAMPLE, cosines, edited

import tokenmill
from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.repetition import measure_repetition
from tokenmill.core.backends.cpu.loading import ModelWeights
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import pool
from tokenmill.core.models.batch import Sequences
from tokenmill.core.precision import row_limits
from tokenmill.core.precision.checks import EmbeddingCheck

ORDINARY = [list(range(5, 5 + length)) for length in (30, 4, 12)]
REPETITIVE = [[7] * 40, [7, 8, 9] * 5, [9] * 6 + list(range(10, 60)), [*range(5, 25), *[30] * 20]]
MIXTURE = [ORDINARY[0], *REPETITIVE[:2], *ORDINARY[1:], *REPETITIVE[2:]]


@pytest.fixture(autouse=True)
def _every_format(monkeypatch):
    monkeypatch.setattr(target, "BYTES_ARE_FASTER", True)
    monkeypatch.setattr(target, "NARROW_IS_FASTER", True)


def same_rows(found, expected):
    return [np.array_equal(a, b) for a, b in zip(found, expected, strict=True)]


def pooled(arithmetic, rows):
    model = open_model(BERT)
    sequences = Sequences.of([np.array(ids) for ids in rows])
    return pool(CpuBackend([model], [arithmetic], 1), model.transformer, sequences, "mean", [])


def recorded_arithmetic(output):
    return json.loads((output / "_manifest.json").read_text())["models"][0]["arithmetic"]


def test_repetition_is_the_share_of_pairs_that_are_equal():
    def share(ids):
        pairs = list(itertools.combinations(ids, 2))
        return sum(a == b for a, b in pairs) / max(1, len(pairs))

    random = np.random.default_rng(0)
    lengths = random.integers(1, 40, 100)
    rows = [random.integers(0, random.integers(1, 50), length) for length in lengths]
    found = np.empty((len(rows), 2))
    measure_repetition(np.concatenate(rows), lengths, 12, np.zeros(50, np.int32), found)
    assert found.tolist() == [[share(ids), share(ids[:12])] for ids in rows]


@pytest.mark.parametrize("pooling", ["mean", "cls", "none"])
def test_repetitive_rows_get_the_bits_of_high(pooling):
    embed = tokenmill.load(BERT, pooling=pooling).embed
    found = embed(MIXTURE, precision="fast")
    at_high = embed(MIXTURE, precision="high")
    assert same_rows(found, at_high) == [row in REPETITIVE for row in MIXTURE]
    assert all(same_rows(found, [embed([row], precision="fast")[0] for row in MIXTURE]))


def test_windows_get_more_bits_if_they_repeat_are_tiny_or_open_with_a_run():
    ordinary = list(range(5, 35))
    rows = [ordinary, [7, 8, 9] * 5, ordinary[:5], [6, 7, 7, *ordinary], ordinary[:6]]
    perplexity = tokenmill.load(GPT2).perplexity
    fast = perplexity(rows, precision="fast")
    high = perplexity(rows, precision="high")
    exact = perplexity(rows, precision="exact")
    assert same_rows(fast, high) == [False, True, True, True, False]
    assert same_rows(high, exact) == [False, False, False, True, False]
    assert fast.tolist() == [perplexity([row], precision="fast")[0] for row in rows]


def test_sixteen_bit_weights_are_loaded_only_when_a_row_needs_them(monkeypatch):
    def load(weights, arithmetic, original=ModelWeights.load):
        loaded.append(arithmetic.precision)
        return original(weights, arithmetic)

    loaded = []
    monkeypatch.setattr(ModelWeights, "load", load)
    pooled(Arithmetic("fast"), ORDINARY)
    assert loaded == ["fast"]
    pooled(Arithmetic("fast"), MIXTURE)
    assert loaded == ["fast", "fast", "high"]


def test_rows_outside_the_limits_of_length_get_the_bits_of_high():
    rows = [list(range(5, 5 + length)) for length in (9, 10, 20, 21)]
    found = pooled(Arithmetic("mixed", shortest=10, longest=20), rows)
    assert same_rows(found, pooled(Arithmetic("high"), rows)) == [True, False, False, True]


@pytest.mark.parametrize("dimensions", [32, 8])
def test_rows_whose_tokens_cancel_are_computed_again(dimensions):
    random = np.random.default_rng(1)
    rows = [random.permutation(range(5, 90))[: random.integers(9, 40)].tolist() for _ in range(40)]
    model = tokenmill.load(BERT, precision="exact", pooling="none", normalize=False)
    cancellations = [
        np.square(x).sum(1).mean() / np.square(x.mean(0)[:dimensions]).sum() / len(x) ** 0.5
        for x in model.embed(rows, add_bos=False, add_eos=False)
    ]
    middle = np.sort(cancellations)[10:30]
    widest_gap = np.diff(middle).argmax()  # so that rounding takes no row across the limit
    limit = middle[widest_gap : widest_gap + 2].mean()

    arithmetic = Arithmetic("fast", dimensions=dimensions, most_cancellation=limit)
    found = pooled(arithmetic, rows)
    assert same_rows(found, pooled(Arithmetic("high"), rows)) == [c > limit for c in cancellations]
    assert all(same_rows(found, [pooled(arithmetic, [row])[0] for row in rows]))


def test_auto_is_checked_at_the_jobs_dimensions(tmp_path):
    def spoil_the_first(weights):
        """A small share of the whole vector comes from a difference of large, equal halves."""
        noise = np.zeros_like(weights)
        noise[0] = np.random.default_rng(0).normal(0, 20, weights.shape[1])
        return np.hstack([weights + noise, -noise])

    changes = {
        "blk.1.ffn_up.weight": lambda values: np.concatenate([values, values]),
        "blk.1.ffn_up.bias": lambda values: np.concatenate([values, values]),
        "blk.1.ffn_down.weight": spoil_the_first,
    }
    path = edited(tmp_path / "m.gguf", "bert", tensors=changes)
    model = tokenmill.load(path)
    right = model.embed(SAMPLE, precision="exact", dimensions=4)
    error_if_cut_later = 1 - cosines(model.embed(SAMPLE)[:, :4], right).min()
    error = 1 - cosines(model.embed(SAMPLE, dimensions=4), right).min()
    assert error < error_if_cut_later / 4


@pytest.mark.parametrize(("accurate_up_to", "longest"), [(3000, 3000), (1600, 1500), (0, 512)])
def test_auto_is_checked_at_the_jobs_token_limit(tmp_path, monkeypatch, accurate_up_to, longest):
    def accepts_row(check, found, expected):
        return real_accepts_row(check, found, expected) and lengths[-1] <= accurate_up_to

    def long_sample(model, length):
        ids = real_long_sample(model, length)
        lengths.append(len(ids))
        return ids

    lengths = []
    real_accepts_row = EmbeddingCheck.accepts_row
    real_long_sample = row_limits.long_sample
    monkeypatch.setattr(EmbeddingCheck, "accepts_row", accepts_row)
    monkeypatch.setattr(row_limits, "long_sample", long_sample)
    settings = {"nomic-bert.context_length": 4096, "general.name": str(tmp_path)}
    model = edited(tmp_path / "m.gguf", "nomic-bert", settings)
    tokenmill.embed(["a text"], model, tmp_path / "out", pooling="mean", max_tokens=3000)
    assert lengths[0] == 3000
    assert recorded_arithmetic(tmp_path / "out")["longest"] == longest


def test_arithmetic_that_was_stored_without_row_limits_has_none():
    stored = {"precision": "fast", "kept_high": [], "narrowed": ["a"], "accuracy": None}
    assert Arithmetic.from_dict(stored) == Arithmetic("fast", narrowed=("a",))
    assert Arithmetic.from_dict(stored).longest is None
