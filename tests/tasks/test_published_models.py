"""Published models against their original implementations, and against published figures.

These download about 5 GB, so they run only with TOKENMILL_TEST_DATA set.
"""

import csv
import hashlib
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, ROOT, cli_json, cosines, read, vectors

import tokenmill
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.text.special import special_from_gguf
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.vocabulary import ORIGINAL_KEY, read_spec

pytestmark = pytest.mark.usefixtures("data")
FACTS = json.loads((FIXTURES / "real.json").read_text())
ARRAYS = {
    name.replace("--", "/"): values for name, values in np.load(FIXTURES / "real.npz").items()
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def sts_rows(data, language):
    with (data / f"stsb-{language}-test.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def sts_score(data, folder, model, *options, language="en"):
    sides = []
    for column in (0, 1):
        out = folder / f"{language}{column}.parquet"
        cli_json(
            "embed",
            data / f"stsb-{language}-test.csv",
            "-m",
            model,
            "-o",
            out,
            "--no-header",
            "--column",
            column,
            *options,
        )
        sides.append(vectors(read(out)))
    human = pd.Series([float(row[2]) for row in sts_rows(data, language)])
    return 100 * human.rank().corr(pd.Series(cosines(*sides)).rank())


def wikitext(data):
    return pq.read_table(data / "wikitext-2-test.parquet")["text"].to_pylist()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("exact", 0.02), ("high", 0.02), ("auto", 0.1)]
)
def test_minilm_on_sts_b(data, tmp_path, precision, tolerance):
    assert sts_score(data, tmp_path, MINILM, "--precision", precision) == pytest.approx(
        82.03, abs=tolerance
    )


def test_a_quantised_gguf_on_sts_b(data, tmp_path):
    assert sts_score(data, tmp_path, data / "all-MiniLM-L6-v2-Q8_0.gguf") == pytest.approx(
        82.03, abs=0.2
    )


def test_a_multilingual_model_on_sts_b(data, tmp_path):
    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    scores = [
        sts_score(data, tmp_path, model, "--precision", "high", language=language)
        for language in ("en", "de", "zh")
    ]
    assert scores == pytest.approx([84.42, 78.87, 80.47], abs=0.02)


@pytest.mark.parametrize("name", [name for name in FACTS if "/" in name])
@pytest.mark.parametrize("from_metadata", [False, True])
def test_ids_equal_the_original_tokenizers(data, name, from_metadata):
    file = GGUFFile(open_model(name).file.paths)
    if from_metadata:  # only the keys that llama.cpp's converter writes too
        del file.metadata[ORIGINAL_KEY]
    splitter, special = (
        Splitter(f"{name} {from_metadata}", name, lambda: read_spec(file)),
        special_from_gguf(file),
    )

    def ids(rows):  # the originals read <unk> in WikiText as a control token
        return [
            special.frame(body).ids().tolist()
            for body in splitter.split([splitter.mark_controls(row) for row in rows]).rows()
        ]

    assert ids(FACTS["awkward"]) == FACTS[name]["awkward"]
    corpora = {
        language: [text for row in sts_rows(data, language) for text in row[:2]]
        for language in ("en", "de", "zh")
    }
    for corpus, rows in (corpora | {"wikitext": wikitext(data)}).items():
        assert hashlib.sha256(json.dumps(ids(rows)).encode()).hexdigest() == FACTS[name][corpus], (
            corpus
        )


@pytest.mark.parametrize("name", [name for name in ARRAYS if "/" in name])
def test_vectors_equal_the_originals(name):
    bare = name.startswith(("FacebookAI", "distilbert", "google-t5"))
    model = tokenmill.load(
        name, **{"pooling": "cls", "normalize": False, "add_bos": "t5" not in name} if bare else {}
    )
    np.testing.assert_allclose(
        model.embed(FACTS["texts"], precision="exact"), ARRAYS[name], atol=1e-4 if bare else 2e-6
    )
    assert cosines(model.embed(FACTS["texts"], precision="high"), ARRAYS[name]).min() > 0.99999


DEGENERATE = [
    "help " * 150,
    "very " * 34,
    "buy buy buy ",
    "🍐 " * 60,
    "0 1 1 0 1 0 0 0 1 1 " * 6,
    "GATTACAGGC TTAGCCATGA CCGTAAGTCA " * 3,
    "?!.," * 20,
]


@pytest.mark.parametrize("name", [MINILM, "sentence-transformers/all-mpnet-base-v2"])
def test_the_default_keeps_every_rows_cosine_in_zen_5s_formats(data, monkeypatch, name):
    monkeypatch.setattr(target, "BYTES_ARE_FASTER", True)
    monkeypatch.setattr(target, "NARROW_IS_FASTER", True)
    rows = DEGENERATE + [row[0] for row in sts_rows(data, "en")[::10]]
    summary = tokenmill.embed(rows, name, workers=0)
    assert summary.precision == "fast"
    at_high = tokenmill.load(name, precision="high").embed(rows)
    assert cosines(vectors(summary.table), at_high).min() > 0.997


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_a_degenerate_row_keeps_its_perplexity(precision):
    model = tokenmill.load(SMOLLM)
    right = model.perplexity(DEGENERATE, precision="exact")
    assert model.perplexity(DEGENERATE, precision=precision) == pytest.approx(right, rel=0.02)


def test_a_cross_encoder():
    model, texts = (
        tokenmill.load("cross-encoder/ms-marco-MiniLM-L6-v2", precision="exact"),
        FACTS["texts"],
    )
    documents = ["a cobbler mends shoes", "tides follow the moon"]
    assert model.rerank("who mends shoes?", documents) == pytest.approx(
        [7.0452, -11.3729], abs=1e-4
    )
    scores = model.rerank([texts[2], texts[5], texts[5]], [texts[5], texts[2], texts[5][900:]])
    assert scores == pytest.approx(ARRAYS["long pairs"], abs=1e-4)


@pytest.mark.parametrize(
    ("model", "right", "error"), [(SMOLLM, 22.677, 1.053), (GPT2, 30.012, 1.383)]
)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("exact", 1e-4), ("high", 5e-4), ("fast", 5e-3)]
)
def test_the_llama_cpp_protocol(data, model, right, error, precision, tolerance):
    summary = cli_json(
        "perplexity",
        "-m",
        model,
        "-f",
        data / "wiki.test.raw",
        "--chunks",
        16,
        "--precision",
        precision,
    )
    assert summary["perplexity"] == pytest.approx(right, rel=tolerance)
    assert summary["stderr"] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_rows_agree_with_transformers_and_lm_eval(data, model):
    rows = wikitext(data)[:24]
    found = tokenmill.perplexity(rows, model, context=96, precision="exact").table
    assert max(found["n_tokens"].to_pylist()) > 2 * 96
    assert found["nll"].to_pylist() == pytest.approx(FACTS[model]["row_nll"], rel=2e-5)
    rolling = tokenmill.perplexity(
        [row for row in rows if row], model, context=96, protocol="lm-eval"
    )
    assert -rolling.nll == pytest.approx(sum(FACTS[model]["lm_eval"]), rel=5e-4)


def test_the_transformers_guide_at_stride_512(data):
    summary = tokenmill.perplexity(wikitext(data)[:80], GPT2, protocol="hf", stride=512)
    assert summary.perplexity == pytest.approx(FACTS[GPT2]["guide"], rel=5e-4)


def test_a_chat_gets_the_ids_that_transformers_gives():
    assert tokenmill.load(SMOLLM).tokenize(FACTS["chat"]) == FACTS[SMOLLM]["chat"]


def run_example(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments],
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def test_the_search_example(tmp_path):
    found = run_example(
        "search.py",
        ROOT / "tokenmill/data/sample.txt",
        tmp_path / "out",
        "what happens when a big star dies?",
    )
    assert "supernova" in found.splitlines()[0]


def test_the_filter_example(tmp_path):
    run_example(
        "filter.py", ROOT / "examples/pages.jsonl", tmp_path / "scores", tmp_path / "kept.parquet"
    )
    assert set(pq.read_table(tmp_path / "kept.parquet")["source"].to_pylist()) == {"article"}
