"""Completions, as lm-evaluation-harness asks for them, against transformers."""

import numpy as np
import openai
import pytest
from serving import serving
from support import LLAMA, SAMPLE, expected

import tokenmill

LONG = " ".join(SAMPLE[:12])
CHAT = [{"role": "user", "content": "who plays?"}, {"role": "assistant", "content": "A man."}]
SERVED = {"precision": "exact", "context": 64}


@pytest.fixture(scope="module")
def server():
    with serving(LLAMA, options=SERVED, pass_tokens=64) as client:
        yield client


def complete(server, prompt, **fields):
    """As lm-evaluation-harness asks."""
    body = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    return server.post("/v1/completions", json={"model": "llama", "prompt": prompt} | body | fields)


def logprobs(server, prompt, **fields):
    return [choice["logprobs"] for choice in complete(server, prompt, **fields).json()["choices"]]


def test_completions_give_transformers_log_probabilities_and_one_more(server):
    right = expected("llama")
    found = logprobs(server, [right["short_ids"].tolist(), right["long_ids"].tolist()])
    for own, name in zip(found, ("short_logprobs", "long_logprobs"), strict=True):
        assert own["token_logprobs"][0] is None
        np.testing.assert_allclose(own["token_logprobs"][1:-1], right[name], atol=1e-4)
    (without,) = logprobs(server, right["short_ids"].tolist(), max_tokens=0)
    np.testing.assert_allclose(without["token_logprobs"][1:], right["short_logprobs"], atol=1e-4)


def test_only_the_most_likely_of_all_tokens_is_greedy(server):
    context = expected("llama")["short_ids"].tolist()
    every = logprobs(server, [[*context, token] for token in range(352)])
    values = np.array([own["token_logprobs"][-2] for own in every])
    assert np.exp(values).sum() == pytest.approx(1, abs=1e-4)
    tops = np.array([max(own["top_logprobs"][-2].values()) for own in every])
    np.testing.assert_allclose(tops, values.max(), atol=1e-5)
    assert np.flatnonzero(values == tops).tolist() == [values.argmax()]
    (next_token,) = logprobs(server, context)
    assert next_token["token_logprobs"][-1] == pytest.approx(values.max(), abs=1e-5)
    assert next_token["tokens"][-1] == every[values.argmax()]["tokens"][-2]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for this route
def test_openais_client_scores_a_text_and_is_refused_generation(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    text = "A man plays 雪."
    reply = client.completions.create(
        model="llama", prompt=text, echo=True, logprobs=0, max_tokens=0
    )
    assert reply.choices[0].text.endswith(text)
    right = tokenmill.perplexity([text], LLAMA, **SERVED).nll
    assert -sum(reply.choices[0].logprobs.token_logprobs[1:]) == pytest.approx(right)
    with pytest.raises(openai.BadRequestError, match="does not generate"):
        client.completions.create(model="llama", prompt=text)
    with pytest.raises(openai.BadRequestError, match="does not generate"):
        client.chat.completions.create(model="llama", messages=CHAT)


@pytest.mark.parametrize(
    ("prompt", "fields", "words"),
    [
        ([5], {"max_tokens": 16}, "does not generate"),
        ([5], {"temperature": 0.7}, "does not generate"),
        ([5], {"stream": True}, "does not generate"),
        ([5], {"logprobs": 5}, "0 or 1"),
        ([[5], [352]], {}, "Input 1 cannot be computed: token id 352"),
        ([[5], []], {}, "no tokens"),
        ([5] * 65, {}, "--context of 64"),
        (LONG, {}, "--context of 64"),
    ],
    ids=range(8),
)
def test_a_prompt_that_cannot_be_scored_is_refused(server, prompt, fields, words):
    assert words in complete(server, prompt, **fields).json()["error"]["message"]


def test_the_shortest_and_the_longest_prompts_are_scored(server):
    assert logprobs(server, [5], max_tokens=0)[0]["token_logprobs"] == [None]
    assert [len(own["tokens"]) for own in logprobs(server, [[5], [5] * 64])] == [2, 65]
