"""Perplexity over HTTP against jobs, and a language model's tokenizer."""

import pytest
from serving import serving
from support import BERT, LLAMA, SAMPLE

import tokenmill

LONG = " ".join(SAMPLE[:12])
CHAT = [{"role": "user", "content": "who plays?"}, {"role": "assistant", "content": "A man."}]
SERVED = {"precision": "exact", "context": 64}


@pytest.fixture(scope="module")
def server():
    with serving(BERT, LLAMA, options=SERVED, pass_tokens=64) as client:
        yield client


def test_the_harness_finds_the_language_models_tokenizer(server):
    def encode(text, special=False):
        body = {"prompt": text, "add_special_tokens": special}
        return server.post("/tokenize", json=body).json()["tokens"]

    special = server.service.models.find("llama").base.tokenizer.special
    assert encode(server.get("/tokenizer_info").json()["eos_token"]) == [special.eos]
    text = " Ångström 雪の駅\nok"
    assert encode(text, special=True) == tokenmill.load(LLAMA).tokenize(text)
    assert server.post("/detokenize", json={"tokens": encode(text)}).json() == {"prompt": text}
    assert server.post("/detokenize", json={"tokens": [10**6]}).status_code == 422


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (["fig tree", LONG, "", LONG[::-1], "A man."], {"per_token": True}),
        ([LONG, "fig"], {"context": 16, "stride": 5}),
        ([LONG, "fig"], {"protocol": "lm-eval"}),
        (SAMPLE[:8], {"protocol": "llama.cpp", "context": 32, "chunks": 3}),
        (SAMPLE[:8], {"protocol": "hf", "stride": 48}),
        ([[5, 6, 7], list(range(5, 300))], {}),
        ([CHAT], {"chat_turns": "assistant"}),
    ],
    ids=range(7),
)
def test_perplexity_has_the_bits_of_a_job(server, rows, options):
    done = tokenmill.perplexity(rows, LLAMA, **SERVED | options)
    reply = server.post("/v1/perplexity", json={"input": rows, **options}).json()
    for name in reply["data"][0].keys() - {"index"}:
        assert [row[name] for row in reply["data"]] == done.table[name].to_pylist()
    assert reply["summary"]["perplexity"] is not None
    assert reply["summary"] == {name: done[name] for name in reply["summary"]}


def test_one_chat_needs_no_list_around_it(server):
    reply = server.post("/v1/perplexity", json={"input": CHAT}).json()
    assert (
        reply["data"][0]["nll"]
        == tokenmill.perplexity([CHAT], LLAMA, **SERVED).table["nll"][0].as_py()
    )


def test_completions_of_a_prompt_are_scored_as_a_job_scores_them(server):
    table = {"q": ["Who plays?"] * 2, "text": [" A man.", " " + LONG]}
    done = tokenmill.perplexity(table, LLAMA, prompt_column="q", **SERVED)
    reply = server.post("/v1/perplexity", json={"input": table["text"], "prompt": "Who plays?"})
    assert [row["nll"] for row in reply.json()["data"]] == done.table["nll"].to_pylist()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": "a", "stride": 100}, "stride 100 would skip tokens"),
        ({"input": "a", "protocol": "llama.cpp"}, "use a smaller context"),
        ({"input": ["a", "b", "c"], "prompt": ["a", "b"]}, "2 prompts for 3 inputs"),
        ({"input": "word " * 100_000, "stride": 1}, "raise the stride"),
        ({"input": [[5] * 900 + [999]]}, "token id 999"),
        ({"input": [[*CHAT, 5]]}, "Input 0 cannot be computed"),
        ({"input": [[3, 4], CHAT]}, "Every list in input"),
        ({"input": [[{"a": "b"}]]}, "Every list in input"),
        ({"input": [3, 4], "prompt": "1 2"}, "both be text"),
    ],
    ids=range(9),
)
def test_a_wrong_perplexity_request_is_told_why(server, body, words):
    reply = server.post("/v1/perplexity", json=body)
    assert reply.status_code == 422
    assert words in reply.json()["error"]["message"]
