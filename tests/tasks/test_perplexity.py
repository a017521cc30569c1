"""Protocols against a token-by-token reference, and comparisons against full logits."""

import math
from functools import cache

import numpy as np
import pytest
from support import (
    BERT,
    GPT2,
    LLAMA,
    SAMPLE,
    TINY,
    cli,
    cli_json,
    contents,
    cosines,
    edited,
    texts,
    write_lines,
)

import tokenmill
from tokenmill import RequestError
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.windows import lay_windows


@cache
def log_probabilities(path, history):
    """Float64, from the last hidden state. Other tests check that against transformers."""
    model, matrix = loaded(path)
    logits = model.embed([list(history)])[0].astype(float) @ matrix.T
    return logits - np.log(np.exp(logits).sum())


@cache
def loaded(path):
    model = tokenmill.load(
        path, pooling="last", normalize=False, precision="exact", input_type="ids"
    )
    tensors = model._file.file.tensors
    return model, tensors.get("output.weight", tensors["token_embd.weight"]).floats().astype(float)


def nll(path, history, token):
    return -log_probabilities(path, tuple(history))[token]


def document_reference(path, tokens, bos, context, stride):
    room = context - len(bos)  # for real tokens in a window
    surprises, target = [], 0 if bos else 1
    while target < len(tokens):
        last = min(len(tokens) - 1, room if not surprises else target + min(stride, room) - 1)
        start = max(0, last - room)
        surprises += [nll(path, bos + tokens[start:t], tokens[t]) for t in range(target, last + 1)]
        target = last + 1
    return surprises


def test_the_documented_windows():
    settings = ScoreSettings("document", 4, 4, None, False, "all")
    assert list(lay_windows(10, settings, False)) == [(0, 1, 5), (4, 5, 9), (5, 9, 10)]
    assert list(lay_windows(11, settings, True)) == [(0, 1, 5), (3, 5, 8), (6, 8, 11)]


@pytest.mark.parametrize("stride", [1, 3, 8])
@pytest.mark.parametrize(("path", "bos"), [(GPT2, []), (LLAMA, [0])])
def test_document_windows_equal_a_token_by_token_reference(path, bos, stride):
    rows = [np.random.default_rng(n).integers(8, 352, n).tolist() for n in (1, 7, 8, 9, 17)]
    table = tokenmill.perplexity(
        [bos + row for row in rows],
        path,
        context=8,
        stride=stride,
        per_token=True,
        precision="exact",
    ).table
    for row, found in zip(rows, table.to_pylist(), strict=True):
        right = document_reference(path, row, bos, 8, stride)
        assert found["token_ids"] == row[1 - len(bos) :]
        np.testing.assert_allclose(found["token_logprobs"], np.negative(right), atol=1e-4)
        assert found["perplexity"] == (
            pytest.approx(np.exp(np.mean(right)), rel=1e-4) if right else None
        )


@pytest.mark.parametrize(("path", "bos"), [(GPT2, []), (LLAMA, [0])])
def test_the_joined_protocols_and_lm_eval(tmp_path, path, bos):
    rows, model = SAMPLE[:3], tokenmill.load(path)

    ids = model.tokenize("\n".join(rows))
    chunks = [bos + ids[i + len(bos) : i + 9] for i in range(0, len(ids) - 8, 9)]
    right = np.array([nll(path, chunk[:t], chunk[t]) for chunk in chunks for t in range(5, 9)])
    found = cli_json(
        "perplexity",
        "-m",
        path,
        "-f",
        write_lines(tmp_path / "t.raw", rows),
        "-c",
        9,
        "--precision",
        "exact",
    )
    assert (found["protocol"], found["n_scored"], found["rows"]) == (
        "llama.cpp",
        len(right),
        len(chunks),
    )
    assert found["perplexity"] == pytest.approx(np.exp(right.mean()), rel=1e-5)
    assert found["stderr"] == pytest.approx(
        np.exp(right.mean()) * math.sqrt(right.var() / (len(right) - 1)), rel=1e-4
    )
    assert tokenmill.perplexity(
        rows, path, protocol="llama.cpp", context=9, chunks=2, precision="exact"
    ).nll == pytest.approx(right[:8].sum(), rel=1e-5)

    ids = model.tokenize("\n\n".join(rows))
    for stride in (3, 8):
        starts = {t: next(s for s in range(0, t + 1, stride) if t < s + 8) for t in range(len(ids))}
        right = [nll(path, ids[start:t], ids[t]) for t, start in starts.items() if t > start]
        found = tokenmill.perplexity(
            rows, path, protocol="hf", context=8, stride=stride, precision="exact"
        )
        assert (found.n_scored, found.nll) == (len(right), pytest.approx(sum(right), rel=1e-5))

    total = sum(sum(document_reference(path, [0, *model.tokenize(row)], [], 8, 8)) for row in rows)
    found = tokenmill.perplexity(rows, path, protocol="lm-eval", context=8, precision="exact")
    assert found.word_perplexity == pytest.approx(
        math.exp(total / len(" ".join(rows).split())), rel=1e-4
    )
    assert found.byte_perplexity == pytest.approx(math.exp(total / len("".join(rows))), rel=1e-5)


def test_zero_logits_give_the_vocabulary_size(tmp_path):
    model = edited(tmp_path / "m.gguf", "llama", tensors={"output.weight": np.zeros_like})
    for precision in ("exact", "high", "fast"):
        assert tokenmill.perplexity(
            SAMPLE[:3], model, precision=precision
        ).perplexity == pytest.approx(352, rel=1e-6)


def test_the_corpus_figure_weighs_tokens_and_not_rows():
    summary = tokenmill.perplexity(["ab", SAMPLE[4], "雪の駅"], LLAMA)
    table = summary.table.to_pydict()
    assert summary.perplexity == pytest.approx(math.exp(sum(table["nll"]) / sum(table["n_scored"])))
    assert summary.perplexity != pytest.approx(np.mean(table["perplexity"]), rel=0.01)
    assert summary.bits_per_byte == pytest.approx(
        sum(table["nll"]) / math.log(2) / (2 + len(SAMPLE[4]) + 9)
    )
    unscored = tokenmill.perplexity(["~ and so on"], GPT2)
    assert unscored.bits_per_byte == pytest.approx(unscored.nll / math.log(2) / len(" and so on"))
    assert tokenmill.perplexity([[9, 10, 11]], GPT2).bits_per_byte is None


def test_two_tokens_at_5_nats_and_98_at_2_give_7_85(monkeypatch):
    def decode(_, passages, windows):
        nlls = np.where(windows.n_scored == 2, 5.0, 2.0)
        return nlls.repeat(windows.n_scored).reshape(-1, 1, 1)

    monkeypatch.setattr("tokenmill.tasks.perplexity.task.PerplexityTask.decode", decode)
    assert tokenmill.perplexity([[9] * 3, [9] * 99], GPT2).perplexity == pytest.approx(
        7.85, abs=0.005
    )


def test_rows_with_nothing_to_score():
    rows = tokenmill.perplexity([None, "", " \t\n", "\0", "x"], GPT2).table.to_pylist()
    assert [row["perplexity"] is None for row in rows] == [True, True, False, True, True]
    assert [row["_error"] is None for row in rows] == [False, True, True, True, True]
    assert tokenmill.perplexity([""], GPT2).perplexity is None


def test_a_long_row_is_shared_out_with_the_same_bits(tmp_path, monkeypatch):
    from tokenmill.workers.worker import Worker

    rows, shares, run_section = ["short", " ".join(SAMPLE), "end"], [], Worker.run_section
    monkeypatch.setattr(Worker, "run_section", lambda *a: (shares.append(a[-1]), run_section(*a)))
    whole = tokenmill.perplexity(rows, LLAMA, context=16, per_token=True)
    assert not shares
    assert (
        tokenmill.perplexity(rows, LLAMA, context=16, per_token=True, shard_rows=8).table
        == whole.table
    )
    assert len(shares) > 8

    def interrupted(*arguments):
        if arguments[-1] == 5:
            raise KeyboardInterrupt
        run_section(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Worker, "run_section", interrupted)
        tokenmill.perplexity(
            rows, LLAMA, tmp_path / "out", context=16, per_token=True, shard_rows=8
        )
    shares.clear()
    assert (
        tokenmill.perplexity(rows, LLAMA, tmp_path / "out", context=16, per_token=True).table
        == whole.table
    )
    assert min(shares) == 5


def test_a_completion_is_scored_given_its_prompt():
    model, prompts, completions = (
        tokenmill.load(LLAMA),
        ["The ferry", "The ferry ", "", SAMPLE[4]],
        [" left late", "the late", "owl", ""],
    )
    table = tokenmill.perplexity(
        {"p": prompts, "text": completions}, LLAMA, prompt_column="p", per_token=True
    ).table
    whole = tokenmill.perplexity(
        [p + c for p, c in zip(prompts, completions, strict=True)], LLAMA, per_token=True
    ).table
    for found, full, scored in zip(
        table.to_pylist(), whole.to_pylist(), [" left late", " the late", "owl", ""], strict=True
    ):
        assert found["token_ids"] == model.tokenize(scored, special=False)
        assert (
            found["token_logprobs"]
            == full["token_logprobs"][full["n_scored"] - found["n_scored"] :]
        )


def test_only_the_assistants_turns_are_scored():
    roles, model = ["user", "assistant"] * 2, tokenmill.load(LLAMA)
    chat = [
        {"role": role, "content": text}
        for role, text in zip(roles, ["who", " me ", "why", "a </s> b"], strict=True)
    ]
    found = tokenmill.perplexity(
        [chat], LLAMA, chat_turns="assistant", per_token=True, precision="exact"
    ).table.to_pylist()[0]
    assert found["token_ids"] == [
        *model.tokenize("me", special=False),
        2,
        *model.tokenize("a </s> b", special=False),
        2,
    ]
    ids = model.tokenize(chat)
    assert found["token_logprobs"][-1] == pytest.approx(-nll(LLAMA, ids[:-1], 2), abs=1e-4)


def test_groups_quantiles_and_the_histogram(tmp_path):
    rows, groups = texts(200), ["a", "b/c", None, "a"] * 50
    summary = tokenmill.perplexity({"text": rows, "g": groups}, LLAMA, group_by="g", shard_rows=30)
    assert {name: group["rows"] for name, group in summary.groups.items()} == {
        "": 50,
        "a": 100,
        "b/c": 50,
    }
    assert summary.groups["b/c"]["perplexity"] == tokenmill.perplexity(rows[1::4], LLAMA).perplexity
    for share, value in summary.quantiles.items():
        assert value == pytest.approx(
            np.quantile(
                summary.table["perplexity"].to_pylist(), float(share), method="inverted_cdf"
            ),
            rel=0.003,
        )
    assert sum(bin["count"] for bin in summary.histogram) == 200
    assert "####" in str(summary)


@pytest.fixture
def noisy(tmp_path):
    random = np.random.default_rng(0)
    noise = {
        name: lambda w: w + random.normal(0, 0.03, w.shape)
        for name, w in contents("llama")[1].items()
        if w.ndim == 2
    }
    return edited(tmp_path / "noisy.gguf", "llama", tensors=noise)


def test_compare_agrees_with_full_logits_in_float64(noisy):
    rows = [tokenmill.load(LLAMA).tokenize(text) for text in SAMPLE[:4]]
    p, q = (
        np.array(
            [log_probabilities(path, tuple(row[:t])) for row in rows for t in range(1, len(row))]
        )
        for path in (LLAMA, noisy)
    )
    right = np.arange(len(p)), np.concatenate([row[1:] for row in rows])
    kl, log_ratio, delta = (
        (np.exp(p) * (p - q)).sum(1),
        p[right] - q[right],
        np.exp(q[right]) - np.exp(p[right]),
    )
    summary = tokenmill.compare(
        SAMPLE[:4], [LLAMA, noisy, TINY / "llama.gguf", LLAMA], precision="exact", shard_rows=3
    )
    found, _, itself = summary.candidates
    assert summary.perplexity == pytest.approx(np.exp(-p[right].mean()), rel=1e-5)
    for name, value in {
        "ratio": np.exp(log_ratio.mean()),
        "ratio_stderr": np.exp(log_ratio.mean()) * log_ratio.std(ddof=1) / math.sqrt(len(p)),
        "mean_kl": kl.mean(),
        "top_agreement": (p.argmax(1) == q.argmax(1)).mean(),
        "mean_delta_p": delta.mean(),
        "rms_delta_p": np.sqrt(np.square(delta).mean()),
    }.items():
        assert found[name] == pytest.approx(value, rel=1e-3), name
    assert found["kl_quantiles"]["0.99"] == pytest.approx(
        np.quantile(kl, 0.99, method="inverted_cdf"), rel=0.003
    )
    assert (itself["mean_kl"], itself["ratio"], itself["top_agreement"]) == (0, 1, 1)


def test_compare_refuses_different_vocabularies():
    with pytest.raises(RequestError, match="different vocabularies"):
        tokenmill.compare(["a"], [BERT, TINY / "xlm-roberta"])


def test_compare_of_embedding_models(tmp_path):
    other = edited(
        tmp_path / "m.gguf", "bert", tensors={"blk.1.ffn_up.weight": lambda w: np.round(w * 4) / 4}
    )
    rows = texts(120)
    a, b = (
        tokenmill.load(path, precision="high", max_tokens=32).embed(rows) for path in (BERT, other)
    )
    nearest = [np.argsort(-(v @ v.T), axis=1)[:, 1:11] for v in (a, b)]
    found, itself = tokenmill.compare(
        rows, [BERT, other, BERT], report=tmp_path / "r.html"
    ).candidates
    assert found["mean_cosine"] == pytest.approx(cosines(a, b).mean())
    assert found["worst_cosine"] == pytest.approx(cosines(a, b).min(), abs=1e-4)
    assert found["neighbour_agreement"] == pytest.approx(
        np.mean([len(set(x) & set(y)) / 10 for x, y in zip(*nearest, strict=True)]), abs=0.005
    )
    assert found["neighbour_agreement"] < itself["neighbour_agreement"] == 1
    assert "Same neighbours" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("command", ["perplexity", "compare"])
def test_reports_are_self_contained_and_escape_the_corpus(tmp_path, noisy, command):
    corpus = write_lines(
        tmp_path / "<b>.txt", ["<script>alert(1)</script>", '"><img src=x>', *SAMPLE[:3]]
    )
    models = ["-m", LLAMA] + ["-m", noisy] * (command == "compare")
    arguments = [command, corpus, *models, "--text-unit", "line", "-o", tmp_path / "out.parquet"]
    assert cli(*arguments).returncode == 0
    done = cli(*arguments, "--report", tmp_path / "r.html")  # also of a finished job
    page = (tmp_path / "r.html").read_text()
    assert done.returncode == 0
    assert not any(text in page for text in ("<script", "<img", "<b>", "://"))
    assert all(text in page for text in ("&lt;", "<svg", " nats"))
    assert ("Size against quality" in page) == (command == "compare")
