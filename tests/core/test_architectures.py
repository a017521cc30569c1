"""Each architecture against transformers, from its folder and from llama.cpp's GGUF."""

import json
import shutil

import gguf
import numpy as np
import pytest
from support import (
    INPUTS,
    TINY,
    cli,
    cli_json,
    contents,
    cosines,
    edited,
    expected,
    with_every_expert_used,
    write_gguf,
)

import tokenmill
from tokenmill import RequestError
from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.reference import ReferenceBackend
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import token_vectors
from tokenmill.core.models.batch import Sequences

FOLDERS = sorted(p.name for p in TINY.iterdir() if p.is_dir() and not p.name.endswith("reranker"))
SOURCES = FOLDERS + [
    f"{n}.gguf" for n in FOLDERS if (TINY / f"{n}.gguf").exists() and n != "nomic-bert-moe"
]
DECODERS = [s for s in SOURCES if "long_logprobs" in expected(s.removesuffix(".gguf"))]


def hidden_states(source, rows, precision, backend=CpuBackend):
    """Before any dense layer, which `embed` would apply."""
    model = open_model(source)
    sequences = Sequences.of(rows)
    opened = backend([model], [Arithmetic(precision)], 1)
    return token_vectors(opened, model.transformer, sequences, [], Bits.CHOSEN)


@pytest.mark.parametrize("backend", [ReferenceBackend, CpuBackend])
@pytest.mark.parametrize("source", SOURCES)
def test_hidden_states_match_the_original(source, backend):
    right = expected(source.removesuffix(".gguf"))
    found = hidden_states(TINY / source, [right["short_ids"], right["long_ids"]], "exact", backend)
    states = np.vstack([right["short_hidden"], right["long_hidden"]])
    np.testing.assert_allclose(found, states, atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", SOURCES)
def test_the_worst_token_keeps_its_precision(tmp_path, source):
    ids = expected(source.removesuffix(".gguf"))
    rows = [ids["short_ids"], ids["long_ids"]]
    model = with_every_expert_used(tmp_path, source)
    right = hidden_states(model, rows, "exact", ReferenceBackend)
    assert cosines(hidden_states(model, rows, "high"), right).min() > 0.99999
    at_fast = cosines(hidden_states(model, rows, "fast"), right)
    assert at_fast.min() > 0.98  # of single tokens, whose errors no pooling averages out
    assert np.median(at_fast) > 0.995


@pytest.mark.parametrize("source", DECODERS)
def test_log_probabilities_match_the_original(source):
    right = expected(source.removesuffix(".gguf"))
    rows = [right["short_ids"], right["long_ids"]]
    table = tokenmill.perplexity(rows, TINY / source, precision="exact", per_token=True).table
    for found, label in zip(table["token_logprobs"].to_pylist(), ("short", "long"), strict=True):
        np.testing.assert_allclose(found, right[f"{label}_logprobs"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "source", ["bert", "bert.gguf", "xlm-roberta", "t5", "gemma-embedding", "gemma-embedding.gguf"]
)
def test_pipelines_match_sentence_transformers(source):
    right, model = (
        expected(source.removesuffix(".gguf")),
        tokenmill.load(TINY / source, precision="exact", max_tokens=32),
    )
    prompt = {"prompt": "search: "} if source.endswith(".gguf") else {"prompt_name": "query"}
    for name, options in {
        "vectors": {},
        "query_vectors": prompt,
        "cut_vectors": {"dimensions": 16, "normalize": True},
        "binary_vectors": {"dtype": "binary"},
    }.items():
        np.testing.assert_allclose(
            model.embed(INPUTS["texts"], **options), right[name], atol=2e-5, rtol=0
        )


RERANKERS = [
    f"{name}-reranker" for name in ("bert", "xlm-roberta", "distilbert", "modern-bert", "qwen3")
]


@pytest.mark.parametrize("source", RERANKERS + [f"{name}.gguf" for name in RERANKERS[1:]])
def test_rerankers_match_the_original_and_cut_pairs_as_it_does(source):
    queries, documents = zip(*INPUTS["pairs"], strict=True)
    options = {"precision": "exact", "max_tokens": 360 if "qwen3" in source else 24}
    if source == "qwen3-reranker":  # its folder describes a plain language model
        options["rerank_style"] = "qwen3"
    scores = tokenmill.load(TINY / source, **options).rerank(queries, documents)
    np.testing.assert_allclose(
        scores, expected(source.removesuffix(".gguf"))["scores"], atol=1e-4, rtol=0
    )
    table = tokenmill.rerank(
        {"q": queries, "d": documents}, TINY / source, query_column="q", **options
    ).table
    assert table["score"].to_pylist() == scores.tolist()
    assert table["truncated"].to_pylist()[::3] == [False, True]


@pytest.mark.parametrize("pooling", ["cls", "mean", "last", "max"])
def test_poolings(pooling):
    right = expected("mpnet")
    states = right["long_hidden"]
    wanted = {"cls": states[0], "mean": states.mean(0), "last": states[-1], "max": states.max(0)}[
        pooling
    ]
    model = tokenmill.load(TINY / "mpnet", pooling=pooling, normalize=False, precision="exact")
    np.testing.assert_allclose(
        model.embed([right["short_ids"], right["long_ids"]])[1], wanted, atol=1e-4
    )


def test_a_decoder_embeds_by_its_last_token():
    right = expected("qwen3")
    model = tokenmill.load(
        TINY / "qwen3", pooling="last", normalize=False, precision="exact", input_type="ids"
    )
    np.testing.assert_allclose(
        model.embed([right["long_ids"]])[0], right["long_hidden"][-1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"metadata": {"llama.attention.max_alibi_bias": 8.0}}, "max_alibi_bias"),
        ({"metadata": {"llama.rope.scaling.type": "spiral"}}, "spiral"),
        ({"metadata": {"llama.attention.head_count": 3}}, "head_count|RoPE|shape"),
        ({"metadata": {"llama.block_count": 2**30}}, "block_count"),
        ({"metadata": {"llama.embedding_length": "wide"}}, "embedding_length"),
        ({"tensors": {"blk.0.ffn_up.scale": np.ones(1)}}, "blk.0.ffn_up.scale"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "blk.1.attn_v.weight"),
        ({"tensors": {"blk.1.ffn_down.weight": lambda w: w[:, :8]}}, "blk.1.ffn_down.weight"),
        (
            {"tensors": {"blk.1.ffn_down.weight": lambda w: np.where(w == w.max(), np.nan, w)}},
            "ffn_down.weight holds NaN",
        ),
    ],
)
def test_what_is_not_implemented_or_not_sound_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(RequestError, match=named):
        tokenmill.perplexity(["some text"], edited(tmp_path / "m.gguf", "llama", **changes))


def test_files_that_llama_cpp_leaves_incomplete_are_refused():
    with pytest.raises(RequestError, match=r"pooler.*hub id or folder"):
        tokenmill.load(TINY / "bert-reranker.gguf").rerank("a", ["b"])
    with pytest.raises(RequestError, match=r"experts' bias.*hub id or folder"):
        tokenmill.load(TINY / "nomic-bert-moe.gguf")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "rwkv"}, "rwkv"),
    ],
)
def test_a_folder_with_unimplemented_settings_is_refused(tmp_path, change, named):
    config = shutil.copytree(TINY / "bert", tmp_path / "m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(RequestError, match=named):
        tokenmill.load(config.parent)


def test_a_damaged_header_never_crashes(tmp_path):
    whole, random, refused = (TINY / "llama.gguf").read_bytes(), np.random.default_rng(0), 0
    for trial in range(150):
        damaged = bytearray(whole[: random.integers(len(whole))] if trial < 30 else whole)
        if trial >= 30:
            damaged[random.choice([random.integers(900), random.integers(7000, 10000)])] = (
                random.integers(256)
            )
        (path := tmp_path / f"{trial}.gguf").write_bytes(damaged)
        try:
            tokenmill.load(path).perplexity(["some text"])
            assert trial >= 30
        except RequestError:
            refused += 1
    assert refused > 60


def test_split_files_give_the_same_bits(tmp_path):
    metadata, tensors = contents("llama")
    for number in range(3):
        own = (metadata if number == 0 else {"general.architecture": "llama"}) | {"split.count": 3}
        write_gguf(
            tmp_path / f"m-{number + 1:05}-of-00003.gguf",
            own,
            dict(list(tensors.items())[number::3]),
        )
    whole = tokenmill.load(TINY / "llama.gguf").perplexity("the ferry")
    assert tokenmill.load(tmp_path / "m-00001-of-00003.gguf").perplexity("the ferry") == whole
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(RequestError, match="00003-of-00003"):
        tokenmill.load(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.parametrize("precision", ["exact", "high", "fast"])
@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_weights_left_in_the_file_give_the_same_bits(monkeypatch, name, precision):
    monkeypatch.setattr("tokenmill.core.backends.cpu.loading._MOST_FOR_GPTQ", 0)
    packed = tokenmill.load(TINY / name, precision=precision).perplexity(INPUTS["texts"])
    monkeypatch.setenv("TOKENMILL_PACKED_GIB", "0")
    np.testing.assert_array_equal(
        tokenmill.load(TINY / name, precision=precision).perplexity(INPUTS["texts"]), packed
    )


def test_a_model_that_cannot_fit_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr("tokenmill.system.machine.memory", lambda: 2**28)
    with pytest.raises(RequestError, match=r"0\.4 GiB more, but there is 0\.2 GiB"):
        tokenmill.perplexity(["text"], TINY / "llama")


@pytest.mark.parametrize("precision", ["exact", "high", "fast"])
def test_activations_past_float16_are_right(tmp_path, precision):
    """Values 2**18 times too large, and an output matrix that takes the factor out again."""
    scaled = {
        "blk.0.ffn_up.weight": lambda w: w * 2**18,
        "blk.0.ffn_down.weight": lambda w: w / 2**18,
    }
    scaled |= {
        "blk.0.attn_v.weight": lambda w: w * 2**18,
        "blk.0.attn_output.weight": lambda w: w / 2**18,
    }
    right, model = (
        expected("llama"),
        tokenmill.load(edited(tmp_path / "m.gguf", "llama", tensors=scaled)),
    )
    found = np.log(model.perplexity([right["long_ids"]], precision=precision)[0])
    assert found == pytest.approx(
        -right["long_logprobs"].mean(), abs={"exact": 1e-5, "high": 1e-3, "fast": 0.05}[precision]
    )


def test_a_row_that_overflows_gets_an_error_and_no_nan(tmp_path):
    def huge_row(table):
        table[9] = np.linspace(-3e38, 3e38, 32)
        return table

    model = edited(tmp_path / "m.gguf", "bert", tensors={"token_embd.weight": huge_row})
    for precision in ("exact", "high", "fast"):
        rows = tokenmill.embed(
            [[0, 8, 2], [0, 9, 2], [0, 10, 2]], model, precision=precision
        ).table.to_pylist()
        assert [row["_error"] is None for row in rows] == [True, False, True]
        assert rows[1]["embedding"] is None


@pytest.mark.parametrize(
    ("type", "tolerance"), [("f32", 1e-4), ("bf16", 1e-4), ("f16", 1e-3), ("q8_0", 0.2)]
)
def test_convert_writes_a_standard_gguf(tmp_path, type, tolerance):
    path = tmp_path / "m.gguf"
    cli_json("convert", TINY / "llama", "-o", path, "--type", type)
    ours, theirs = gguf.GGUFReader(path), gguf.GGUFReader(TINY / "llama.gguf")
    assert {t.name: t.shape.tolist() for t in ours.tensors} == {
        t.name: t.shape.tolist() for t in theirs.tensors
    }
    assert type.upper() in {t.tensor_type.name for t in ours.tensors}
    for key in ("model", "pre", "tokens", "merges", "token_type", "bos_token_id", "add_bos_token"):
        assert (
            ours.fields[f"tokenizer.ggml.{key}"].contents()
            == theirs.fields[f"tokenizer.ggml.{key}"].contents()
        )
    right = expected("llama")
    np.testing.assert_allclose(
        hidden_states(path, [right["long_ids"]], "exact"), right["long_hidden"], atol=tolerance
    )
    assert "exists" in cli("convert", TINY / "llama", "-o", path).stderr
