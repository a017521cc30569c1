"""Jobs on this machine's own GPUs."""

import pytest
from support import BERT, cli_json, cosines, read, texts, vectors, write_lines

import tokenmill
from tokenmill.core.backends.cuda.devices import usable_gpus

pytestmark = pytest.mark.gpu


def test_ray_workers_give_the_bits_of_one_process(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", texts(5000))
    options = ["-m", BERT, "--device", "cuda", "--shard-rows", 100]
    cli_json("embed", corpus, "-o", tmp_path / "ray", "--workers", len(usable_gpus()), *options)
    cli_json("embed", corpus, "-o", tmp_path / "here", "--workers", 0, *options)
    assert read(tmp_path / "ray") == read(tmp_path / "here")


def test_a_gpus_output_answers_queries_on_the_cpu(tmp_path):
    rows = texts(50)
    summary = tokenmill.embed(rows, BERT, tmp_path / "out", device="cuda", precision="high")
    on_cpu = tokenmill.load(tmp_path / "out").embed(rows)
    assert cosines(vectors(summary.table), on_cpu).min() > 0.9999
