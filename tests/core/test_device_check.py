"""A right back end passes the check against the CPU, and wrong ones do not."""

from dataclasses import replace

import numpy as np
import pytest
from support import TINY

from tokenmill import JobError
from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.reference import Opaque, ReferenceBackend, ReferenceOps
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.models.batch import Batch
from tokenmill.core.precision import device_check
from tokenmill.core.precision.device_check import check_device


@pytest.fixture(autouse=True)
def _not_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def check(ops, name="llama", precision="high"):
    class RowByRow(ReferenceBackend):
        def _map(self, sequences, work, bits):
            parts = [slice(row, row + 1) for row in range(len(sequences))]
            return [work(ops(len(sequences)), Batch(sequences[part]), part) for part in parts]

    check_device(RowByRow([open_model(TINY / name)], [Arithmetic(precision)], 1), "cuda")


class Right(ReferenceOps):
    def __init__(self, rows):
        self.rows = rows


class Float16(Right):
    def linear(self, x, *arguments, **options):
        result = super().linear(Opaque(np.float16(x.values).astype(float)), *arguments, **options)
        return Opaque(np.float16(result.values).astype(float))


class SoftmaxInBase2(Right):
    def _attend_within(self, qkv, heads):
        return super()._attend_within(qkv, replace(heads, scale=heads.scale * np.log(2)))


class OnlyOneTileOfKeys(Right):
    def _attend_within(self, qkv, heads):
        return super()._attend_within(qkv, replace(heads, behind=32))


class NoRotation(Right):
    def rope(self, qkv, *arguments):
        return qkv


class WrongPool(Right):
    def pool(self, x, batch, largest):
        return super().pool(x, batch, not largest)


class WrongTargets(Right):
    def nll(self, hidden, head, targets):
        return super().nll(hidden, head, np.roll(targets, 1))


class OneOverflow(Right):
    def nll(self, hidden, head, targets):
        return np.append(super().nll(hidden, head, targets)[:-1], np.inf)


class SumsFollowTheBatch(Right):
    def add(self, residual, x):
        return Opaque(super().add(residual, x).values * (1 + 1e-7 * self.rows))


@pytest.mark.parametrize("name", ["bert", "bert-reranker", "t5", "gpt2", "mixtral"])
def test_right_back_ends_pass(name):
    check(Float16, name)


@pytest.mark.parametrize("precision", ["exact", "high", "fast"])
def test_the_cpu_passes_at_each_precision(precision):
    models = [open_model(TINY / "llama"), open_model(TINY / "llama.gguf")]
    check_device(CpuBackend(models, [Arithmetic(precision)] * 2, 2), "cuda")


@pytest.mark.parametrize(
    ("ops", "precision", "sign"),
    [
        (Float16, "exact", "exact allows"),
        (SoftmaxInBase2, "high", "tokens' vectors"),
        (OnlyOneTileOfKeys, "high", "tokens' vectors"),
        (NoRotation, "fast", "tokens' vectors"),
        (WrongPool, "fast", "pooled vectors"),
        (WrongTargets, "fast", "NLLs"),
        (OneOverflow, "fast", "not finite"),
        (SumsFollowTheBatch, "exact", "alone"),
    ],
)
def test_wrong_back_ends_fail(ops, precision, sign):
    with pytest.raises(JobError, match=f"GPU computes .*llama wrongly .*{sign}"):
        check(ops, precision=precision)


def test_the_interpreters_sums_may_follow_the_batch(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    check(SumsFollowTheBatch)
    with pytest.raises(JobError, match="NLLs"):
        check(WrongTargets)


def test_the_cpus_side_is_computed_once(monkeypatch):
    check(Right)
    monkeypatch.setattr(device_check, "open_backend", None)
    check(Right)
