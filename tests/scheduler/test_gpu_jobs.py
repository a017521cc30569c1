"""Jobs with --device cuda, on pretend GPUs that compute as the CPU does."""

import json
import os
import threading
import time
from dataclasses import replace

import pytest
from support import BERT, LLAMA, ROOT, TINY, cli, cli_json, read, texts, write_lines

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.reference import ReferenceOps
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.models.batch import Batch
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.units import Span
from tokenmill.job.job import make_job
from tokenmill.scheduler import roles
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.plan import Plan, make_units
from tokenmill.scheduler.ray_private import loopback_only
from tokenmill.system import machine
from tokenmill.tasks.registry import check_options
from tokenmill.workers.worker import Worker

PRETEND = ROOT / "tests/pretend_gpu"


class Log:
    def __init__(self, folder):
        self.folder = folder

    def events(self, name):
        every = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        return [facts for facts in every if facts["event"] == name]

    def fault_once(self):
        pytest.importorskip("cupy")
        (self.folder / "fault").touch()


@pytest.fixture(autouse=True)
def log(tmp_path_factory, monkeypatch):
    """This process, and any that it starts, has two pretend GPUs."""
    folder = tmp_path_factory.mktemp("log")
    monkeypatch.setenv("PRETEND_GPU_LOG", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(PRETEND), prepend=os.pathsep)
    monkeypatch.syspath_prepend(PRETEND)
    import pretend_devices

    pretend_devices.install(monkeypatch.setattr, monkeypatch.setitem)
    return Log(folder)


@pytest.mark.parametrize(
    ("task", "model", "options"),
    [
        ("embed", BERT, {"precision": "high"}),
        ("perplexity", LLAMA, {}),
        ("rerank", TINY / "bert-reranker", {"query_column": "query"}),
        ("compare", [LLAMA, TINY / "llama.gguf"], {}),
    ],
)
def test_every_task_runs_on_the_device(log, task, model, options):
    rows = {"text": texts(30), "query": texts(30, seed=1)}
    run = getattr(tokenmill, task)
    summary = run(rows, model, device="cuda", shard_rows=4, **options)
    assert (summary.workers, summary.devices) == (0, {"cuda": summary.shards})
    assert len(log.events("open")) == 1
    assert summary.table == run(rows, model, **options).table


def test_what_the_machine_lacks_is_refused_before_anything_starts(tmp_path, monkeypatch):
    out = tmp_path / "out"
    with pytest.raises(RequestError, match="2 can be seen; lower --workers 3"):
        tokenmill.embed(["fig"], BERT, out, device="cuda", workers=3)
    monkeypatch.setattr(machine, "memory", lambda: 3 << 30)
    with pytest.raises(RequestError, match="2 GPU worker"):
        tokenmill.embed(["fig"], BERT, out, device="cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RequestError, match="found no GPU"):
        tokenmill.embed(["fig"], BERT, out, device="cuda", workers=1)
    assert not out.exists()


def test_an_idle_gpu_is_mentioned_unless_a_device_was_chosen(capsys, monkeypatch):
    tokenmill.embed(["fig"], BERT, progress=True)
    assert capsys.readouterr().err.count("--device cuda to use the Pretend H100") == 1
    tokenmill.embed(["fig"], BERT, progress=True, device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tokenmill.embed(["fig"], BERT, progress=True)
    assert "cuda" not in capsys.readouterr().err


def test_a_fault_in_this_process_stops_the_job_ready_to_resume(tmp_path, log):
    log.fault_once()
    arguments = (texts(100), BERT, tmp_path / "out")
    with pytest.raises(JobError, match=r"GPU faulted .*IllegalAddress"):
        tokenmill.embed(*arguments, device="cuda", precision="high")
    assert tokenmill.embed(*arguments, device="cuda", precision="high").rows == 100


def test_a_stop_does_not_wait_for_the_shards_in_hand(monkeypatch):
    all_in_hand = threading.Barrier(roles.SHARDS_ON_A_GPU, timeout=60)
    finished = []

    def commit(worker, shard, *_):
        all_in_hand.wait()
        if shard.number == 0:
            raise KeyboardInterrupt
        for _ in range(2000):
            worker.advance(1, 1)
            time.sleep(0.01)
        finished.append(shard.number)

    monkeypatch.setattr(Worker, "_commit", commit)
    with pytest.raises(KeyboardInterrupt):
        tokenmill.embed(texts(4), BERT, device="cuda", precision="high", shard_rows=1)
    assert finished == []


def test_a_wrong_gpu_stops_a_job_and_a_loaded_model(tmp_path, monkeypatch):
    monkeypatch.setattr("pretend_backend.PretendGpu._map", compute_without_rotation)
    with pytest.raises(JobError, match=r"GPU computes .* wrongly"):
        tokenmill.perplexity(texts(5), LLAMA, tmp_path / "out", device="cuda")
    assert not list((tmp_path / "out").glob("part*"))
    model = tokenmill.load(LLAMA, device="cuda")
    for _ in range(2):
        with pytest.raises(JobError, match=r"GPU computes .* wrongly"):
            model.perplexity("fig and owl")


def compute_without_rotation(backend, sequences, work, bits):
    ops = ReferenceOps()
    ops.rope = lambda qkv, *_: qkv
    return [work(ops, Batch(sequences), slice(0, len(sequences)))]


# Plans and estimates


def gpu_job(**given):
    options = check_options("embed", {"device": "cuda", **given})
    job, _ = make_job("embed", [open_model(BERT)], options, Reading("text", input_type="text"))
    return job, options


@pytest.mark.parametrize("products", [21_000_000, 600_000_000, 8_000_000_000])
def test_a_gpus_shards_take_seconds(products):
    job = replace(gpu_job()[0], products_per_token=products)
    plan = Plan(Manifest({}, [], 0), {"a.txt": InputFile(None, 0, 0)})
    (unit,) = make_units(job, plan, [Span("a.txt", 4 * 10**9, "")])
    assert 1.99 <= unit.shard_size.tokens * job.seconds_per_token <= 20


def test_gpus_divide_the_cores_and_every_core_reads(monkeypatch):
    monkeypatch.setattr(machine, "cpus", lambda: 12)
    monkeypatch.setattr(machine, "memory", lambda: 64 << 30)
    assert roles.on_this_machine(*gpu_job(), roles.Role.COMPUTE) == (2, 6, 1)
    assert roles.on_this_machine(*gpu_job(workers=1), roles.Role.COMPUTE) == (1, 12, 1)
    assert roles.on_this_machine(*gpu_job(), roles.Role.READ) == (12, 1, 0)


def test_a_large_job_leaves_the_gpus_to_its_workers_from_the_start(monkeypatch, log):
    class Started(Exception):
        pass

    def start(executor, role):
        raise Started(role.name)

    monkeypatch.setattr(Executor, "_start_workers", start)
    monkeypatch.setattr("tokenmill.job.job._GPU_SECONDS_A_TOKEN", 1.0)
    with pytest.raises(Started, match="CHOOSE"):
        tokenmill.embed(texts(100), BERT, device="cuda")
    assert log.events("choose") == log.events("open") == []


def test_a_dry_run_times_a_gpu_or_says_that_it_did_not(log):
    options = {"dry_run": True, "device": "cuda"}
    nominal = tokenmill.embed(texts(50), BERT, address="unused:1", workers=8, **options)
    assert (nominal.gpus, nominal.time_is_nominal, log.events("open")) == (8, True, [])
    assert nominal.expected_seconds == pytest.approx(
        nominal.tokens * gpu_job()[0].seconds_per_token / 8
    )
    assert "nominal" in str(nominal)
    timed = tokenmill.embed(texts(50), BERT, **options)
    assert (timed.gpus, timed.time_is_nominal, timed.tokens) == (2, False, nominal.tokens)
    assert "Time on 2 GPU(s)" in str(timed)


# From one device to another


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize(("asked", "later"), [("fast", "high"), ("exact", "exact")])
def test_a_job_is_resumed_and_extended_on_another_device(
    tmp_path, capsys, first, second, asked, later
):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    rows = texts(40)
    out = tmp_path / "out"
    write_lines(corpus / "a.txt", rows[:30])
    options = {"precision": asked, "shard_rows": 10}
    tokenmill.embed(corpus, BERT, out, device=first, **options)
    sorted(out.glob("part-*"))[2].unlink()
    write_lines(corpus / "b.txt", rows[30:])

    summary = tokenmill.embed(corpus, BERT, out, device=second, progress=True, **options)
    assert f"at {asked} precision, and goes on with {second} at {later}" in capsys.readouterr().err
    assert (summary.shards_reused, summary.devices) == (2, {first: 2, second: 2})
    assert summary.precision == asked
    kept = tokenmill.load(BERT, precision=asked, device=first).embed(rows[:20])
    added = tokenmill.load(BERT, precision=later).embed(rows[20:])
    assert read(out)["embedding"].to_pylist() == [*kept.tolist(), *added.tolist()]
    assert tokenmill.embed(corpus, BERT, out, device=first, **options).shards_reused == 4


def test_an_output_loads_on_either_device(tmp_path, monkeypatch):
    rows = texts(10)
    out = tmp_path / "out"
    summary = tokenmill.embed(rows, BERT, out, device="cuda", precision="fast")
    on_gpu = tokenmill.load(out, device="cuda").embed(rows)
    assert on_gpu.tolist() == summary.table["embedding"].to_pylist()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    at_high = tokenmill.load(BERT, precision="high").embed(rows)
    assert tokenmill.load(out).embed(rows).tolist() == at_high.tolist() != on_gpu.tolist()
    with pytest.raises(RequestError, match="found no GPU"):
        tokenmill.load(out, device="cuda")


def test_an_earlier_releases_8_bit_results_are_audited_on_their_own_device(tmp_path):
    out = tmp_path / "out"
    tokenmill.embed(texts(3), BERT, out, precision="fast")
    manifest = json.loads((out / "_manifest.json").read_text())
    manifest["arithmetic_version"] -= 1
    (out / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RequestError, match="only with --device cpu"):
        tokenmill.embed(texts(3), BERT, out, precision="fast", device="cuda")


# On Ray


def test_each_worker_has_a_gpu_and_one_that_faults_is_replaced(tmp_path, log):
    log.fault_once()
    corpus = write_lines(tmp_path / "a.txt", texts(3000))
    job = tmp_path / "job.toml"
    job.write_text(
        f'task = "embed"\ninput = "a.txt"\nmodel = "{BERT}"\noutput = "out"\n'
        'device = "cuda"\nprecision = "high"\nshard_rows = 100\nworkers = 2\n'
    )
    done = cli("run", job)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("A worker was lost") == 1
    assert read(tmp_path / "out") == tokenmill.embed(corpus, BERT, precision="high").table
    assert len(log.events("fault")) == 1
    assert {facts["gpu"] for facts in log.events("open")} <= {"3", "5"}


def test_a_driver_without_a_gpu_leaves_the_check_and_the_report_to_workers(
    tmp_path, log, monkeypatch
):
    corpus = write_lines(tmp_path / "a.txt", texts(40))
    options = ["--precision", "fast", "--text-unit", "line", "--report", tmp_path / "report.html"]
    small = {"resources": {"TPU": 0}, "object_store_memory": 80 << 20, "include_dashboard": False}
    with loopback_only():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, num_gpus=0, **small)
            cluster.add_node(num_cpus=3, num_gpus=1, **small)
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
            options += ["--device", "cuda", "--address", cluster.address]
            summary = cli_json("perplexity", corpus, "-m", LLAMA, "-o", tmp_path / "out", *options)
        finally:
            cluster.shutdown()
    assert (summary["workers"], summary["precision"]) == (1, "fast")
    assert [facts["gpu"] for facts in log.events("choose")] == ["3"]
    assert [(facts["gpu"], facts["threads"]) for facts in log.events("open")] == [("3", 3)]
    assert "<span" in (tmp_path / "report.html").read_text()
    monkeypatch.setattr(target, "NARROW_IS_FASTER", False)  # a GPU has no narrow codes
    right = tokenmill.perplexity(corpus, LLAMA, precision="fast", text_unit="line")
    assert read(tmp_path / "out") == right.table
