"""Folders as people have them, against transformers and sentence-transformers."""

import json
import sys

import numpy as np
import pytest
from folders import changed_copy
from support import FIXTURES, INPUTS, expected, vectors

import tokenmill
from tokenmill import RequestError
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.text.splitter import Splitter

VARIANTS = json.loads((FIXTURES / "variants.json").read_text("utf-8"))


def variant(tmp_path, kind, label):
    case = VARIANTS[kind][label]
    if "MeCab" in label:
        pytest.importorskip("fugashi")
    return changed_copy(tmp_path / "model", case["model"], case["changes"]), case


@pytest.mark.parametrize("label", VARIANTS["tokens"])
def test_the_tokenizers_class_decides_the_ids(tmp_path, label):
    folder, case = variant(tmp_path, "tokens", label)
    model = tokenmill.load(folder, parse_special=True)
    assert [model.tokenize(text) for text in VARIANTS["texts"]] == case["ids"]
    stored = open_model(folder).file.get("tokenmill.special_tokens", str)
    assert json.loads(stored) == case["special_tokens"]


@pytest.mark.parametrize("label", VARIANTS["configs"])
def test_a_config_is_read_as_transformers_reads_it(tmp_path, label):
    folder, case = variant(tmp_path, "configs", label)
    rows = [expected(case["model"])["long_ids"]]
    model = tokenmill.load(folder, precision="exact")
    found = model.embed(rows, pooling="mean", normalize=False, max_tokens=64, input_type="ids")
    np.testing.assert_allclose(found[0], case["mean"], atol=1e-4, rtol=0)
    if "nll" in case:
        assert np.log(model.perplexity(rows)[0]) == pytest.approx(case["nll"], abs=1e-4)


@pytest.mark.parametrize("label", VARIANTS["vectors"])
def test_a_pipeline_gives_what_sentence_transformers_gives(tmp_path, label):
    folder, case = variant(tmp_path, "vectors", label)
    texts = INPUTS["texts"][1:4]
    table = tokenmill.embed(texts, folder, tmp_path / "out", precision="exact").table
    np.testing.assert_allclose(vectors(table), case["vectors"], atol=2e-5, rtol=0)
    np.testing.assert_array_equal(tokenmill.load(tmp_path / "out").embed(texts), vectors(table))


@pytest.mark.parametrize("label", VARIANTS["scores"])
def test_a_cross_encoder_gives_what_sentence_transformers_gives(tmp_path, label):
    folder, case = variant(tmp_path, "scores", label)
    queries, documents = zip(*INPUTS["pairs"], strict=True)
    found = tokenmill.load(folder, precision="exact", max_tokens=24).rerank(queries, documents)
    np.testing.assert_allclose(found, case["scores"], atol=1e-4, rtol=0)


def test_a_cross_encoders_default_prompt_can_be_turned_off(tmp_path):
    folder, _ = variant(tmp_path, "scores", "a default prompt")
    queries, documents = zip(*INPUTS["pairs"], strict=True)
    model = tokenmill.load(folder, precision="exact", max_tokens=24, prompt="")
    right = expected("bert-reranker")["scores"]
    np.testing.assert_allclose(model.rerank(queries, documents), right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"normalize": True}, {"dimensions": 8}])
def test_options_still_normalise_a_stored_truncate_dim(tmp_path, options):
    folder, case = variant(tmp_path, "vectors", "truncate_dim")
    cut = np.array(case["vectors"])
    found = tokenmill.load(folder, precision="exact", **options).embed(INPUTS["texts"][1:4])
    np.testing.assert_allclose(found, cut / np.linalg.norm(cut, axis=1)[:, None], atol=2e-5)


def test_only_the_models_own_prompt_holds_control_tokens(tmp_path):
    folder, _ = variant(tmp_path, "vectors", "control tokens in a prompt")
    model = tokenmill.load(folder, precision="exact")
    start = model.tokenize("")[:1]
    end = model.tokenize("")[1:]
    turn = open_model(folder).splitter.controls["<|im_start|>"]

    def by_ids(*body):
        return model.embed([[*start, *body, *end]], prompt="")[0]

    as_text = model.tokenize("user\n<|im_end|>", special=False)
    np.testing.assert_array_equal(model.embed("<|im_end|>"), by_ids(turn, *as_text))
    typed = model.tokenize("<|im_start|>a", special=False)
    np.testing.assert_array_equal(model.embed("a", prompt="<|im_start|>"), by_ids(*typed))


def test_each_chunk_gets_the_control_tokens_of_the_prompt(tmp_path):
    folder, _ = variant(tmp_path, "vectors", "control tokens in a prompt")
    text = " ".join(["the ferry left"] * 30)
    chunks = tokenmill.embed([text], folder, long="chunk", precision="exact").table
    assert "".join(chunks["text"].to_pylist()) == text
    alone = tokenmill.load(folder, precision="exact").embed(chunks["text"].to_pylist())
    np.testing.assert_array_equal(alone, vectors(chunks))


def test_mecab_locates_the_tokens_of_a_long_text(tmp_path):
    folder, _ = variant(tmp_path, "tokens", "MeCab")
    splitter = open_model(folder).splitter
    sentence = "東京の駅で、パンを食べた、"
    ids, spans, _ = splitter.locate(sentence * 200)
    assert ids.tolist() == splitter.split([sentence]).values.tolist() * 200
    assert [(sentence * 200)[a:b] for a, b in spans] == [splitter.piece(i) for i in ids.tolist()]


def test_a_missing_mecab_dictionary_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "unidic", None)
    mecab = {"dictionary": "unidic", "lowercase": False, "by_characters": False}
    spec = {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}, "mecab": mecab}
    with pytest.raises(RequestError, match="pip install fugashi unidic"):
        Splitter("no dictionary", "model", lambda: spec)
