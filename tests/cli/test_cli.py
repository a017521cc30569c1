"""The command line's contract, the cache, and containers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BERT, LLAMA, ROOT, TINY, cli, cli_json, edited, read, write_lines

from tokenmill.system import cache, machine


@pytest.fixture
def corpus(tmp_path):
    return write_lines(
        tmp_path / "a.jsonl", ['{"text": "fig", "q": "who"}', '{"text": "an owl", "q": "what"}']
    )


def test_help_and_import_load_nothing_heavy():
    script = (
        "import sys, tokenmill.cli.commands; assert not {'ray', 'numba', 'numpy', 'pyarrow'} & "
        "set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "perplexity" in cli("--help").stdout


def test_mistakes_get_one_sentence_before_any_worker_starts(tmp_path, corpus):
    (cut := tmp_path / "cut.gguf").write_bytes((TINY / "bert.gguf").read_bytes()[:-999])
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    for named, arguments in {
        "absent.txt does not exist": ["embed", "absent.txt", "-m", BERT],
        "absent.gguf does not exist": ["embed", corpus, "-m", "absent.gguf"],
        "no column 'body'; its columns are 'text', 'q'": [
            "embed",
            corpus,
            "-m",
            BERT,
            "--column",
            "body",
        ],
        "is truncated": ["embed", corpus, "-m", cut],
        "not a GGUF": ["embed", corpus, "-m", corpus],
        "architecture mamba": [
            "embed",
            corpus,
            "-m",
            edited(tmp_path / "m.gguf", "bert", {"general.architecture": "mamba"}),
        ],
        "is an encoder": ["perplexity", corpus, "-m", BERT],
        "--query-column": ["rerank", corpus, "-m", TINY / "bert-reranker"],
        "'sloppy' is not one of": ["embed", corpus, "-m", BERT, "--precision", "sloppy"],
        "no back end for --device tpu": ["embed", corpus, "-m", BERT, "--device", "tpu"],
    }.items():
        done = cli(*arguments, "-o", "out", "--workers", 2, cwd=tmp_path)
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), (
            done.stderr
        )
        assert named in done.stderr
        assert not (tmp_path / "out").exists()


def test_json_summaries(tmp_path, corpus):
    common = {
        "rows",
        "failed_rows",
        "truncated_rows",
        "tokens",
        "seconds",
        "precision",
        "shards",
        "shards_reused",
    }
    assert (
        common
        <= cli_json(
            "rerank",
            corpus,
            "-m",
            TINY / "bert-reranker",
            "-o",
            tmp_path / "out",
            "--query-column",
            "q",
        ).keys()
    )
    assert read(tmp_path / "out").column_names == [
        "text",
        "q",
        "_file",
        "_row",
        "_error",
        "n_tokens",
        "score",
        "truncated",
    ]
    scoring = {"perplexity", "stderr", "n_scored", "bits_per_byte", "protocol", "context", "stride"}
    assert common | scoring <= cli_json("perplexity", corpus, "-m", LLAMA).keys()


@pytest.mark.parametrize(
    "job", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name
)
def test_the_job_files_run_and_options_override_them(tmp_path, job):
    models = {"embed": [BERT], "perplexity": [LLAMA], "compare": [LLAMA, TINY / "llama.gguf"]}[
        job.stem
    ]
    arguments = [part for model in models for part in ("-m", model)]
    arguments += ["--max-tokens", 32] if job.stem == "embed" else ["--report", tmp_path / "r.html"]
    summary = cli_json(
        "run", job, *arguments, "-o", tmp_path / "out", "--precision", "exact", cwd=tmp_path
    )
    assert (summary["task"], summary["precision"], summary["failed_rows"]) == (job.stem, "exact", 0)


def test_a_job_files_mistakes_are_named(tmp_path):
    (job := tmp_path / "job.toml").write_text('task = "embed"\nmax-token = 5')
    assert "did you mean max_tokens" in cli("run", job).stderr


def test_the_cache_is_filled_once_mended_and_cleared(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))

    def run(name):
        cli_json("embed", corpus, "-m", BERT, "-o", tmp_path / name, "--precision", "high")
        return read(tmp_path / name)

    first, second = ThreadPoolExecutor().map(run, ["1", "2"])
    assert {"kernel", "model", "weights", "tokenizer"} <= {
        e["kind"] for e in cli_json("cache", "list")["entries"]
    }
    for entry in (tmp_path / "cache").glob("*.entry"):
        damaged = bytearray(entry.read_bytes())
        damaged[len(damaged) // 2] ^= 1
        entry.write_bytes(damaged)
    assert first == second == run("3")
    assert cli_json("cache", "clear")["entries"] == []


def test_builders_that_start_together_build_once_and_only_idle_entries_are_evicted(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    monkeypatch.setenv("TOKENMILL_CACHE_GIB", str(2500 / 2**30))
    builds = []
    held = list(
        ThreadPoolExecutor(8).map(
            lambda _: cache.fetch(
                "k", 0, "held", lambda p: builds.append(p.write_bytes(bytes(1000)))
            ),
            range(8),
        )
    )
    for key in (1, 2):
        cache.fetch_bytes("k", key, str(key), lambda: bytes(1000))
    assert (len(builds), len(set(held))) == (1, 1)
    assert {entry.label for entry in cache.entries()} == {"held", "2"}


def test_a_cache_that_cannot_be_written_costs_only_time(corpus):
    environment = os.environ | {
        "TOKENMILL_CACHE": "",
        "HOME": str(corpus),
        "XDG_CACHE_HOME": str(corpus),
    }
    assert cli_json("tokenize", "-m", BERT, "fig", env=environment)["pieces"] == [
        "[CLS]",
        "fig",
        "[SEP]",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_threads_and_memory_follow_a_containers_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", write_lines(tmp_path / "cgroup", ["0::/pod/job"]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    assert machine.cpus() == 96
    (tmp_path / "pod/job").mkdir(parents=True)
    for name, text in {
        "pod/job/cpu.max": "max 100000",
        "pod/cpu.max": "100000 100000",
        "memory.max": "1000000",
    }.items():
        (tmp_path / name).write_text(text)
    assert (machine.cpus(), machine.memory()) == (1, 1000000)
