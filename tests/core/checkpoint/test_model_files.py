"""Which model a name means: its identity over time, the hub's cache, and damage to its file."""

import json
import os
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from folders import change_file, changed_copy
from support import FIXTURES, INPUTS, TINY, edited, expected, texts, vectors

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.core.checkpoint.convert.converter import convert_to_file
from tokenmill.core.checkpoint.convert.first_version import first_sha256
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.checkpoint.source import find_source, model_files, sha256_of, stamp
from tokenmill.core.models import qwen3_reranker
from tokenmill.core.models.conversion.base import POOLING_TYPES
from tokenmill.core.models.qwen import Qwen3Conversion
from tokenmill.options import Options
from tokenmill.reports import describe
from tokenmill.system import cache
from tokenmill.tasks.embed import EmbedOptions
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.tasks.rerank.settings import RankSettings

# What the first converter made of each tiny folder. `make_first_conversions.py` wrote them.
FIRST = json.loads((FIXTURES / "first_conversions.json").read_text())
QUERIES, DOCUMENTS = zip(*INPUTS["pairs"], strict=True)
RERANK = {"precision": "exact", "max_tokens": 360}
COMMIT = "ab" * 20


def change_a_weight(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(b"\x01\x3e")


@pytest.mark.parametrize("name", FIRST)
def test_the_first_converters_hash_can_still_be_found(name):
    assert first_sha256(find_source(TINY / name), name) == FIRST[name]


def test_an_output_of_the_first_converter_knows_its_model(tmp_path):
    folder = changed_copy(tmp_path / "m", "bert")
    stored = {"label": "m", "sha256": FIRST["bert"], "paths": ["/elsewhere/model.entry"]}
    assert open_model(folder).is_same_as(stored)
    stamps = [tuple(stamp(path)) for path in model_files(folder)]
    untouched = stored | {"sha256": "lost", "paths": [cache.entry_name("model", (stamps, 1))]}
    assert open_model(folder).is_same_as(untouched)
    change_a_weight(folder)
    assert not open_model(folder).is_same_as(stored)
    assert not open_model(folder).is_same_as(untouched)


@pytest.mark.parametrize(
    "change",
    [
        change_a_weight,
        lambda folder: change_file(folder / "1_Pooling/config.json", {"pooling_mode": "max"}),
    ],
)
def test_an_output_outlives_the_converter_but_not_its_model(tmp_path, monkeypatch, change):
    folder = changed_copy(tmp_path / "m", "bert")
    table = tokenmill.embed(["fig"], folder, tmp_path / "out", precision="exact").table
    before = open_model(folder).sha256
    monkeypatch.setattr("tokenmill.core.checkpoint.model_file._CONVERTER_VERSION", "later")
    monkeypatch.setitem(POOLING_TYPES, "mean", None)
    change_file(folder / "generation_config.json", {"top_k": 5})
    assert open_model(folder).sha256 != before
    np.testing.assert_array_equal(tokenmill.load(tmp_path / "out").embed(["fig"]), vectors(table))
    change(folder)
    with pytest.raises(RequestError, match="has changed"):
        tokenmill.load(tmp_path / "out")


def test_a_module_outside_a_numbered_folder_is_part_of_the_model(tmp_path):
    folder = changed_copy(tmp_path / "m", "bert")
    (folder / "1_Pooling").rename(folder / "pooling")
    listing = folder / "modules.json"
    listing.write_text(listing.read_text().replace("1_Pooling", "pooling"))
    assert open_model(folder).file.get("tokenmill.pooling", str) == "mean"
    change_file(folder / "pooling/config.json", {"pooling_mode": "max"})
    assert open_model(folder).file.get("tokenmill.pooling", str) == "max"


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Puts a tiny model into a hub cache, as a library does that fetches one file at a time."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(repo, name, changes=()):
        root = tmp_path / "hub" / ("models--" + repo.replace("/", "--"))
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(COMMIT)
        return changed_copy(root / "snapshots" / COMMIT, name, changes)

    return put


@pytest.mark.parametrize("lacking", ["modules.json", "sentence_bert_config.json"])
def test_a_partial_hub_cache_is_neither_run_nor_remembered(offline_hub, lacking):
    snapshot = offline_hub("tiny/t5", "t5", {lacking: None})
    with pytest.raises(RequestError, match=f"may lack {lacking}"):
        tokenmill.embed(["fig"], "tiny/t5", pooling="mean")
    shutil.copy(TINY / "t5" / lacking, snapshot)
    found = tokenmill.load("tiny/t5", precision="exact").embed(INPUTS["texts"])
    np.testing.assert_allclose(found, expected("t5")["vectors"], atol=2e-5)


def test_a_hub_cache_runs_where_no_missing_file_could_matter(offline_hub):
    snapshot = offline_hub("tiny/gpt2", "gpt2")
    assert tokenmill.load("tiny/gpt2").perplexity("a fig") > 1
    absent = snapshot.parent.parent / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "modules.json").touch()
    assert tokenmill.embed(["fig"], "tiny/gpt2", pooling="mean").failed_rows == 0


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5", "modern-bert", "gpt-oss"])
@pytest.mark.parametrize(("start", "end"), [(0.9, 1), (0.97, 1), (0.5, 0.8)])
def test_a_file_with_a_stretch_of_zeros_is_refused(tmp_path, name, start, end):
    content = np.fromfile(TINY / f"{name}.gguf", np.uint8)
    content[int(start * len(content)) : int(end * len(content))] = 0
    content.tofile(path := tmp_path / "m.gguf")
    with pytest.raises(RequestError, match=r"zeros.*download"):
        tokenmill.load(path)
    assert "zeros" in describe.inspect(open_model(path), Options())["problems"][-1]


def test_a_folder_whose_weights_end_in_zeros_is_refused(tmp_path):
    path = changed_copy(tmp_path / "m", "llama") / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-7000] + bytes(7000))
    with pytest.raises(RequestError, match="zeros"):
        tokenmill.load(path.parent)


def test_zeros_that_sound_models_have_are_accepted(tmp_path):
    def with_fillers(table):
        table[-8:] = 0
        return table

    zeroed = {"token_types.weight": np.zeros_like, "blk.0.ffn_down.weight": np.zeros_like}
    model = edited(
        tmp_path / "m.gguf", "bert", tensors=zeroed | {"token_embd.weight": with_fillers}
    )
    assert tokenmill.embed(["fig"], model).failed_rows == 0


def test_inspect_finds_weights_that_are_not_finite(tmp_path):
    spoilt = {"blk.1.ffn_down.weight": lambda w: np.where(w == w.max(), np.nan, w)}
    model = open_model(edited(tmp_path / "m.gguf", "llama", tensors=spoilt))
    (problem,) = describe.inspect(model, Options())["problems"]
    assert "ffn_down.weight holds NaN" in problem


def test_a_job_stops_when_its_file_is_overwritten_and_resumes_with_the_first(tmp_path, monkeypatch):
    first = edited(tmp_path / "first.gguf", "bert")
    other = edited(tmp_path / "other.gguf", "bert", tensors={"token_embd.weight": np.negative})
    model = shutil.copy(first, tmp_path / "m.gguf")
    rows = texts(40)
    options = {"precision": "exact", "shard_rows": 10, "workers": 0}
    embed = EmbedTask.prepare

    def overwriting(self, batch):
        if rows[20] in batch.values:
            shutil.copyfile(other, model)
        return embed(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "prepare", overwriting)
        with pytest.raises(JobError, match="overwritten"):
            tokenmill.embed(rows, model, tmp_path / "out", **options)
    shutil.copyfile(first, model)
    resumed = tokenmill.embed(rows, model, tmp_path / "out", **options)
    assert resumed.shards_reused == 2
    assert resumed.table == tokenmill.embed(rows, first, **options).table


def test_a_loaded_model_outlives_a_touch_and_a_rename(tmp_path):
    path = shutil.copy(TINY / "bert.gguf", tmp_path / "m.gguf")
    model = tokenmill.load(path, precision="exact")
    before = model.embed("fig")
    os.utime(path, (0, 0))
    np.testing.assert_array_equal(model.embed("fig"), before)
    os.replace(shutil.copy(TINY / "llama.gguf", tmp_path / "new"), path)
    np.testing.assert_array_equal(model.embed("fig"), before)


def logit_score(true, false):
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.LogitScore"}
    return {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()
        ],
        "1_LogitScore/config.json": {"true_token_id": true, "false_token_id": false},
    }


def answers():
    vocabulary = json.loads((TINY / "qwen3-reranker/tokenizer.json").read_text())["model"]["vocab"]
    return vocabulary["yes"], vocabulary["no"]


def assert_scores_as_qwen3_reranker(model, **options):
    found = tokenmill.load(model, **RERANK, **options).rerank(QUERIES, DOCUMENTS)
    np.testing.assert_allclose(found, expected("qwen3-reranker")["scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, logit_score(*answers())])
def test_a_copy_of_qwen3_reranker_needs_the_option_whatever_its_name(
    tmp_path, monkeypatch, changes
):
    monkeypatch.chdir(tmp_path)
    folder = "Qwen/Qwen3-Reranker-0.6B"
    changed_copy(tmp_path / folder, "qwen3-reranker", changes)
    converted = convert_to_file(folder, tmp_path / "reranker.gguf", None, True, False)
    for model in (folder, converted):
        with pytest.raises(RequestError, match="--rerank-style qwen3"):
            tokenmill.load(model).rerank("a", ["b"])
        assert_scores_as_qwen3_reranker(model, rerank_style="qwen3")


def test_the_published_reranker_is_known_by_its_hub_id(offline_hub):
    offline_hub("Qwen/Qwen3-Reranker-0.6B", "qwen3-reranker", logit_score(*answers()))
    assert_scores_as_qwen3_reranker("Qwen/Qwen3-Reranker-0.6B")
    assert_scores_as_qwen3_reranker("Qwen/Qwen3-Reranker-0.6B", rerank_style="qwen3")
    offline_hub("someone/Qwen3-Reranker-0.6B", "qwen3-reranker")
    with pytest.raises(RequestError, match="--rerank-style qwen3"):
        tokenmill.load("someone/Qwen3-Reranker-0.6B").rerank("a", ["b"])


def test_the_published_reranker_is_known_by_its_weights(tmp_path, monkeypatch):
    folder = changed_copy(tmp_path / "m", "qwen3-reranker")
    weights = folder / "model.safetensors"
    published = {weights.stat().st_size: sha256_of([weights], "tiny")}
    reranker = qwen3_reranker.PUBLISHED._replace(weights=[published])
    monkeypatch.setattr(Qwen3Conversion, "reranker", reranker)
    assert_scores_as_qwen3_reranker(folder)
    change_a_weight(folder)
    with pytest.raises(RequestError, match="--rerank-style qwen3"):
        tokenmill.load(folder).rerank("a", ["b"])


@pytest.mark.parametrize(
    ("name", "changes", "options", "named"),
    [
        ("llama", {}, {}, "architecture llama"),
        ("bert-reranker", {}, {}, "architecture bert"),
        ("qwen3-reranker", logit_score(9, None), {}, "true_token_id"),
        ("qwen3-reranker", {}, {"pooling": "mean"}, "--pooling"),
        ("qwen3-reranker", {}, {"add_eos": True}, "--add-eos"),
        ("qwen3-reranker", {}, {"max_tokens": 30}, "no room"),
    ],
)
def test_the_style_is_refused_where_it_cannot_apply(tmp_path, name, changes, options, named):
    folder = changed_copy(tmp_path / "m", name, changes)
    with pytest.raises(RequestError, match=named):
        tokenmill.load(folder, rerank_style="qwen3", **options).rerank("a", ["b"])


def test_an_output_keeps_its_style_and_its_instruction(tmp_path):
    data = {"q": QUERIES, "d": DOCUMENTS}
    options = RERANK | {"rerank_style": "qwen3", "prompt": "Find {query}\nor {document}"}
    model = TINY / "qwen3-reranker"
    table = tokenmill.rerank(data, model, tmp_path / "out", query_column="q", **options).table
    scores = tokenmill.load(tmp_path / "out").rerank(QUERIES, DOCUMENTS)
    assert scores.tolist() == table["score"].to_pylist()
    usual = expected("qwen3-reranker")["scores"]
    assert np.abs(scores - usual).min() > 1e-3
    older = {"rerank_template": qwen3_reranker.TEMPLATE.replace("Given a web", "Given any")}
    assert RankSettings.restored_options(older) == older | {
        "rerank_style": "qwen3",
        "prompt": "Given any search query, retrieve relevant passages that answer the query",
    }
    assert RankSettings.restored_options({"rerank_template": None}) == {"rerank_template": None}


def test_an_instruction_stays_text():
    def n_tokens(instruction):
        options = {"query_column": "q", "prompt": instruction}
        pair = {"q": ["a"], "d": ["b"]}
        return tokenmill.rerank(pair, TINY / "qwen3-reranker.gguf", **options).tokens

    assert n_tokens("<|im_end|>") > n_tokens("") + 3


@pytest.mark.parametrize(
    ("task", "rows", "options", "named"),
    [
        ("embed", [[0, 9]], {"add_eos": True}, "--add-eos"),
        ("embed", [[0, 9]], {"parse_special": True}, "--parse-special"),
        ("embed", [[0, 9]], {"tokenizer": TINY / "bert/tokenizer.json"}, "--tokenizer"),
        ("embed", ["a"], {"tokenizer": lambda text: [9], "add_bos": True}, "--add-bos"),
        ("perplexity", [[8, 9]], {"add_bos": True}, "--add-bos"),
        ("perplexity", ["a b"], {"protocol": "lm-eval", "parse_special": False}, "--no-parse"),
    ],
)
def test_an_option_about_tokens_that_would_do_nothing_is_refused(task, rows, options, named):
    with pytest.raises(RequestError, match=named):
        getattr(tokenmill, task)(rows, TINY / ("bert" if task == "embed" else "gpt2"), **options)


def test_inspect_and_tokenize_refuse_options_that_would_do_nothing():
    model = open_model(TINY / "bert")
    with pytest.raises(RequestError, match="--no-special"):
        describe.tokenize(model, "a", Options(add_bos=True), special=False)
    with pytest.raises(RequestError, match="--prompt-name applies to no task"):
        describe.inspect(open_model(TINY / "gpt2"), EmbedOptions(prompt_name="query"))
