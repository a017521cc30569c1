"""Whole tiny models on the GPU's back end, and what it does when memory is short."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gguf
import numpy as np
import pytest
from support import (
    INPUTS,
    TINY,
    cli,
    contents,
    cosines,
    edited,
    expected,
    with_every_expert_used,
    write_gguf,
    write_lines,
)

import tokenmill
from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.cuda import loading
from tokenmill.core.backends.cuda.backend import CudaBackend
from tokenmill.core.backends.cuda.batching import Batcher
from tokenmill.core.backends.cuda.devices import is_interpreted
from tokenmill.core.backends.reference import ReferenceBackend
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import pool, pooled_positions, token_vectors
from tokenmill.core.inference.scoring import measure_windows
from tokenmill.core.models.batch import Sequences
from tokenmill.errors import JobError, RequestError

MODELS = sorted(p.name for p in TINY.iterdir() if p.is_dir() and not p.name.endswith("reranker"))


def opened(backend, source, precision="high"):
    return backend([open_model(TINY / source)], [Arithmetic(precision)], 1)


def random_rows(*lengths):
    random = np.random.default_rng(0)
    return Sequences.of([random.integers(5, 200, length) for length in lengths])


def hidden_states(backend, sequences, bits=Bits.CHOSEN):
    return token_vectors(backend, backend.transformers[0], sequences, [], bits)


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_at_exact_and_high(tmp_path, name):
    sequences = random_rows(3, 33)
    backend = opened(CudaBackend, name)
    right = hidden_states(opened(ReferenceBackend, name), sequences)
    np.testing.assert_allclose(hidden_states(backend, sequences, Bits.FLOAT), right, atol=1e-4)

    source = with_every_expert_used(tmp_path, name)
    if source != TINY / name:
        backend = opened(CudaBackend, source)
        right = hidden_states(opened(ReferenceBackend, source), sequences)
    assert cosines(hidden_states(backend, sequences), right).min() > 0.9999


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_nll_is_the_originals(name):
    ids = Sequences.of([expected(name)["long_ids"]]).tokens
    right = -expected(name)["long_logprobs"]
    backend = opened(CudaBackend, name, "exact")
    found = measure_windows(backend, ids, ids.lengths - 1).ravel()
    np.testing.assert_allclose(found, right, atol=1e-4)
    backend.use([Arithmetic("high")])
    assert abs(measure_windows(backend, ids, ids.lengths - 1).mean() - right.mean()) < 5e-4


@pytest.mark.parametrize("name", ["bert", "qwen2"])
def test_eight_bits_and_a_mix(name, monkeypatch):
    if is_interpreted():  # the built-in texts would take a minute
        monkeypatch.setattr(
            "tokenmill.core.backends.calibration.sample_tokens",
            lambda model, held_out: random_rows(35, 2, 2, 35),
        )
        monkeypatch.setattr(loading, "model_key", lambda model: (model.sha256, "short samples"))
    sequences = random_rows(30)
    right = hidden_states(opened(ReferenceBackend, name), sequences)
    backend = opened(CudaBackend, name, "fast")
    errors = 1 - cosines(hidden_states(backend, sequences), right)
    assert errors.max() < 0.02
    assert 1e-5 < np.median(errors) < 0.005

    names = tuple(matrix.name for matrix in backend.transformers[0].matrices)
    backend.use([Arithmetic("mixed", kept_high=names[:-2])])
    mixed_errors = 1 - cosines(hidden_states(backend, sequences), right)
    assert np.median(mixed_errors) < np.median(errors) / 2


@pytest.mark.parametrize("factor", [1e5, 1e-5])
def test_activations_beyond_the_range_of_float16(tmp_path, factor):
    """Each pair of changes leaves the model's results as they were."""
    factors = {
        "attn_v": factor,
        "attn_output": 1 / factor,
        "ffn_up": factor,
        "ffn_down": 1 / factor,
    }
    changes = {f"blk.0.{name}.weight": lambda w, by=by: w * by for name, by in factors.items()}
    model = edited(tmp_path / "m.gguf", "llama", tensors=changes)
    sequences = random_rows(20)
    right = hidden_states(opened(ReferenceBackend, "llama.gguf"), sequences)
    assert cosines(hidden_states(opened(CudaBackend, model), sequences), right).min() > 0.9999


def quantised_model(tmp_path):
    metadata, tensors = contents("qwen3")
    for name, values in tensors.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q4_0
            tensors[name] = (gguf.quants.quantize(values, kind), kind)
    return write_gguf(tmp_path / "m.gguf", metadata, tensors)


def test_a_model_with_no_room_for_16_bits_stays_quantised_and_keeps_its_bits(
    tmp_path, runtime, monkeypatch
):
    model = quantised_model(tmp_path)
    sequences = random_rows(9)
    roomy = opened(CudaBackend, model)
    monkeypatch.setattr(runtime, "free_bytes", lambda: loading.weight_bytes(roomy.models))
    cramped = opened(CudaBackend, model)
    assert (roomy.is_streaming, cramped.is_streaming) == (False, True)
    found = hidden_states(cramped, sequences)
    np.testing.assert_array_equal(found, hidden_states(roomy, sequences))
    assert cosines(found, hidden_states(opened(ReferenceBackend, model), sequences)).min() > 0.9999


def test_a_model_that_does_not_fit_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "free_bytes", lambda: 1000)
    with pytest.raises(RequestError, match=r"GPU has 0.0 GiB free.*smaller quantisation"):
        opened(CudaBackend, "bert")


def test_weights_that_are_not_finite_are_refused(tmp_path):
    changes = {"blk.0.ffn_up.weight": lambda w: np.where(w == w.max(), np.nan, w)}
    with pytest.raises(RequestError, match=r"blk.0.ffn_up.weight holds NaN"):
        opened(CudaBackend, edited(tmp_path / "m.gguf", "bert", tensors=changes))


def test_batches_shrink_when_memory_runs_out():
    def work(ops, batch, part):
        if len(batch.ids) > 25:
            raise MemoryError
        return list(range(part.start, part.stop))

    backend = opened(CudaBackend, "bert")
    batches = backend.map(random_rows(10, 10, 25, 3, 4, 5, 20, 1), work)
    assert [row for batch in batches for row in batch] == list(range(8))
    assert len(batches) < 8

    with pytest.raises(JobError, match="A row of 26 tokens does not fit"):
        backend.map(random_rows(4, 26, 4), work)
    assert backend.map(random_rows(4, 4), work) == [[0, 1]]


def test_resident_matrices_give_way_to_a_long_row_and_to_another_format(runtime, monkeypatch):
    def work(ops, batch, part):
        if not backend.is_streaming:
            raise MemoryError
        return part

    matrices = open_model(TINY / "bert").transformer.matrices
    in_float32 = 4 * sum(matrix.size for matrix in matrices)
    monkeypatch.setattr(runtime, "free_bytes", lambda: 2 * in_float32)
    backend = opened(CudaBackend, "bert", "high")
    backend.use([Arithmetic("exact")])
    assert not backend.is_streaming
    assert backend.map(random_rows(30), work) == [slice(0, 1)]


def test_threads_give_whole_batches_in_turn(runtime):
    given = []

    def work(ops, batch, part):
        for _ in range(3):
            given.append(part.start)
            time.sleep(0.002)
        ops.runtime.download(ops.runtime.zeros((1,), np.float32))

    backend = opened(CudaBackend, "bert")
    backend._batcher = Batcher(5)
    backend.map(random_rows(*[5] * 6), work)
    assert sorted(given[::3]) == list(range(6))
    assert given == np.repeat(given[::3], 3).tolist()


def test_a_long_row_runs_alone_and_batches_grow_back():
    running = []
    company_of_long_rows = []

    def compute(part, length):
        running.append(length)
        time.sleep(0.002)
        if length > 100:
            company_of_long_rows.append(len(running) - 1)
        running.remove(length)

    def call(length):
        batcher.run(random_rows(*[length] * 6), partial(compute, length=length))

    batcher = Batcher(100)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, [60, 101, 60, 60, 101, 60]))
    assert company_of_long_rows == [0] * 12

    failures = [MemoryError()]

    def fail_once(part):
        if failures:
            raise failures.pop()

    rows = random_rows(*[10] * 10)
    counts = [len(batcher.run(rows, fail_once)) for _ in range(12)]
    assert (counts[0], counts[-1]) == (2, 1)


def test_rows_of_several_batches_keep_their_order():
    sequences = pooled_positions(random_rows(9, 2, 7, 11), "cls")
    reference = opened(ReferenceBackend, "distilbert-reranker")
    backend = opened(CudaBackend, "distilbert-reranker", "exact")
    backend._batcher = Batcher(18)

    def scores(backend):
        model = backend.transformers[0]
        return pool(backend, model, sequences, "cls", model.classifier)

    np.testing.assert_allclose(scores(backend), scores(reference), atol=1e-4)


def test_the_python_api_gives_what_sentence_transformers_does():
    model = tokenmill.load(TINY / "bert", device="cuda", precision="exact", max_tokens=32)
    found = model.embed(INPUTS["texts"])
    np.testing.assert_allclose(found, expected("bert")["vectors"], atol=2e-5)


def test_the_command_ends_with_its_summary(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", ["the ferry left"])
    done = cli("embed", corpus, "-m", TINY / "bert", "-o", tmp_path / "out", "--device", "cuda")
    assert done.returncode == 0, done.stderr
    assert "1 on cuda" in done.stdout + done.stderr
    assert "leak" not in done.stderr


def assert_same_bits_alone(backend, sequences):
    alone = [sequences[row : row + 1] for row in range(len(sequences))]
    measures = [lambda rows: hidden_states(backend, rows)]
    if backend.transformers[0].output:
        measures.append(lambda rows: measure_windows(backend, rows.tokens, rows.lengths - 1))
    for measure in measures:
        np.testing.assert_array_equal(np.concatenate(list(map(measure, alone))), measure(sequences))


@pytest.mark.parametrize("name", ["gpt2", "nomic-bert-moe"])
def test_no_tile_or_scale_is_chosen_by_the_batch(name):
    assert_same_bits_alone(opened(CudaBackend, name), random_rows(7, 35))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "high", "fast"])
@pytest.mark.parametrize("name", MODELS)
def test_a_rows_bits_do_not_depend_on_its_batch(name, precision):
    backend = opened(CudaBackend, name, precision)
    longest = min(200, backend.transformers[0].context_length)
    lengths = np.random.default_rng(1).integers(2, longest, 60)
    assert_same_bits_alone(backend, random_rows(*lengths))
