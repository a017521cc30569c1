"""Failed rows are counted by cause."""

import json

import pytest
from support import BERT, LLAMA

import tokenmill


def failing(text):
    if "secret" in text:
        raise KeyError(text)
    return [5]


def lines(*values):
    return b"".join(json.dumps({"text": value}).encode() + b"\n" for value in values)


CHAT = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    ("name", "content", "options", "causes"),
    [
        (
            "a.jsonl",
            lines("owl", None, None, "secret " * 900, "\ud800") + b'{"text": secret\n',
            {"long": "error"},
            {"null": 2, "invalid JSON": 1, "invalid encoding": 1, "too long": 1},
        ),
        ("a.txt", b"owl\nsecret \xff\n", {}, {"invalid encoding": 1}),
        ("a.csv", b"text,n\nowl,1\nelk,2\nsecret,3,4\n", {}, {"wrong number of cells": 1}),
        ("a.txt", b"1 2\n3 secret\n9999999\n", {"input_type": "ids"}, {"invalid token id": 2}),
        ("a.jsonl", lines([1], [], {"a": 1}), {}, {"no tokens": 1, "wrong type": 1}),
        ("a.txt", b"owl\nsecret 1\nsecret 2\n", {"tokenizer": failing}, {"tokenizer function": 2}),
    ],
)
def test_a_summary_gives_each_causes_rows(tmp_path, name, content, options, causes):
    (tmp_path / name).write_bytes(content)
    summary = tokenmill.embed(tmp_path / name, BERT, **options)
    assert list(summary.errors.items()) == list(causes.items())
    assert all(cause in str(summary) for cause in causes)
    assert "secret" not in str(summary)


def test_chats():
    chats = [CHAT, [{"role": "secret", "content": "a"}], [{"role": "user"}]]
    assert tokenmill.perplexity(chats, LLAMA, input_type="chat").errors == {"invalid chat": 2}
