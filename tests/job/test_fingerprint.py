"""Fingerprints leave out defaults, so that a later option strands no output."""

import json
from dataclasses import dataclass

import pytest
from support import BERT, FIXTURES, LLAMA, TINY, texts

import tokenmill
from tokenmill import RequestError
from tokenmill.core.models import qwen3_reranker
from tokenmill.job.fingerprint import with_defaults, without_defaults
from tokenmill.tasks.embed.settings import EmbedSettings
from tokenmill.tasks.embed.task import EmbedTask

ALWAYS = {"task", "model", "precision", "add_bos", "add_eos", "column", "input_type"}


def stored(output):
    fingerprint = json.loads((output / "_manifest.json").read_text("utf-8"))["fingerprint"]
    fingerprint.pop("arithmetic_version", None)
    return fingerprint


def test_only_what_is_resolved_or_chosen_is_stored(tmp_path):
    tokenmill.embed(texts(2), BERT, tmp_path / "a", long="truncate", device="cpu", dtype="int8")
    own = {"pooling", "normalize", "max_tokens", "dimensions", "dtype"}
    assert stored(tmp_path / "a").keys() == ALWAYS | own
    tokenmill.perplexity(texts(2), LLAMA, tmp_path / "b", limit=1)
    own = {"protocol", "context", "stride", "text_unit", "limit"}
    assert stored(tmp_path / "b").keys() == ALWAYS | own


@pytest.mark.parametrize("name", ["folder", "joined"])
def test_defaults_mean_what_format_1_spelled_out(name):
    whole = stored(FIXTURES / "format-1-jobs" / name)
    short = without_defaults(whole)
    assert len(short) < len(whole) - 8
    assert with_defaults(short).items() >= whole.items()


def test_an_output_resumes_after_an_option_is_added(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class LaterSettings(EmbedSettings):
        sparse: bool = False

    @dataclass(frozen=True)
    class SparseSettings(EmbedSettings):
        sparse: bool = True

    out = tmp_path / "out"
    tokenmill.embed(texts(4), BERT, out)
    monkeypatch.setattr(EmbedTask, "settings_class", LaterSettings)
    monkeypatch.setattr("tokenmill.tasks.embed.resolve.EmbedSettings", LaterSettings)
    assert tokenmill.embed(texts(4), BERT, out).shards_reused == 1
    assert tokenmill.load(out).embed("fig").shape == (32,)
    monkeypatch.setattr("tokenmill.tasks.embed.resolve.EmbedSettings", SparseSettings)
    with pytest.raises(RequestError, match="its --sparse was False, not True"):
        tokenmill.embed(texts(4), BERT, out)


def test_a_rerankers_instruction_is_stored_in_its_template_as_in_format_1(tmp_path):
    pairs = {"q": ["who?"], "d": ["an owl"]}
    options = {"query_column": "q", "rerank_style": "qwen3", "prompt": "Find birds"}
    tokenmill.rerank(pairs, TINY / "qwen3-reranker", tmp_path / "out", **options)
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    fingerprint = stored(tmp_path / "out")
    assert fingerprint["rerank_template"] == qwen3_reranker.TEMPLATE.replace(usual, "Find birds")
    assert fingerprint.keys().isdisjoint({"prompt", "rerank_style"})
