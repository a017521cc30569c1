"""A chat's tokens are those that transformers gives that row alone."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, LLAMA, cli_json, edited, write_lines

import tokenmill

CASES = json.loads((FIXTURES / "chats.json").read_text())
TAGGED = CASES["tagged calls"]


def with_template(tmp_path, template, **more):
    metadata = {f"tokenizer.chat_template.{name}": text for name, text in more.items()}
    return edited(tmp_path / "m.gguf", "llama", {"tokenizer.chat_template": template} | metadata)


def scored(data, model, **options):
    """All of each row's ids but the first, which has no predecessor."""
    table = tokenmill.perplexity(data, model, per_token=True, **options).table
    assert table["_error"].drop_null().to_pylist() == []
    return table["token_ids"].to_pylist()


def without_first(rows):
    return [ids[1:] for ids in rows]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["rows", "lines", "array", "strings"])
def test_rows_do_not_change_each_other(tmp_path, name, form):
    case = CASES[name]
    data = case["rows"]
    options = {}
    if form == "lines":
        data = write_lines(tmp_path / "a.jsonl", map(json.dumps, data))
    elif form == "array":
        data = write_lines(tmp_path / "a.json", [json.dumps(data, indent=1)])
    elif form == "strings":
        data = [{key: json.dumps(value) for key, value in row.items()} for row in data]
        options = {"input_type": "chat"}
    model = with_template(tmp_path, case["template"])
    assert scored(data, model, **options) == without_first(case["ids"])


def test_the_nulls_that_parquet_adds_are_not_the_rows_own(tmp_path):
    chosen = [0, 2]
    rows = [
        TAGGED["rows"][index] | {"tools": TAGGED["rows"][index].get("tools")} for index in chosen
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = scored(tmp_path / "a.parquet", with_template(tmp_path, TAGGED["template"]))
    assert found[0] == TAGGED["ids"][0][1:]
    assert len(found[1]) > len(found[0])  # it has its tools


def test_a_parquet_column_of_json_messages(tmp_path):
    messages = [json.dumps(message) for message in TAGGED["rows"][1]["messages"]]
    column = pa.ListArray.from_arrays([0, len(messages)], pa.array(messages, pa.json_()))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    found = scored(tmp_path / "a.parquet", with_template(tmp_path, TAGGED["template"]))
    assert found == [TAGGED["ids"][1][1:]]


@pytest.mark.parametrize("name", ["tagged calls", "calls with their own tokens"])
def test_tool_calls_are_the_assistants_turns(tmp_path, name):
    case = CASES[name]
    model = with_template(tmp_path, case["template"])
    assert scored(case["rows"], model, chat_turns="assistant") == case["assistant_ids"]


def test_a_turn_whose_reasoning_the_template_drops(tmp_path):
    template = TAGGED["template"].replace("{{ m.content }}", "{{ m.content.split('##')[-1] }}")
    model = with_template(tmp_path, template)
    chat = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "Hm.##Done."}]
    assert scored([chat], model, chat_turns="assistant") == [TAGGED["assistant_ids"][5]]


def test_a_row_with_tools_gets_the_template_for_tools(tmp_path):
    parts = CASES["parts"]
    model = with_template(tmp_path, parts["template"], tool_use=TAGGED["template"])
    right = [parts["ids"][1], TAGGED["ids"][2]]
    assert scored(TAGGED["rows"][1:3], model) == without_first(right)


def test_sharegpt_and_content_parts_are_the_same_chat(tmp_path):
    model = with_template(tmp_path, TAGGED["template"])
    call = TAGGED["rows"][1]["messages"][1]["tool_calls"][0]["function"]
    turns = {
        "human": "east",
        "function_call": json.dumps(call),
        "observation": "wet",
        "gpt": "Done.",
    }
    sharegpt = [{"from": speaker, "value": value} for speaker, value in turns.items()]
    parts = [{"type": "text", "text": "ea"}, {"type": "text", "text": "st"}]
    in_parts = [{"role": "user", "content": parts}, *TAGGED["rows"][1]["messages"][1:]]
    assert scored([sharegpt, in_parts], model) == [TAGGED["ids"][1][1:]] * 2


def test_the_command_tokenizes_a_chat_with_tools(tmp_path):
    model = with_template(tmp_path, TAGGED["template"])
    found = cli_json("tokenize", json.dumps(TAGGED["rows"][2]), "-m", model, "--input-type", "chat")
    assert found["ids"] == TAGGED["ids"][2]


def test_a_bad_chat_says_why_and_stays_in_the_output(tmp_path):
    image = [{"type": "image_url", "image_url": {"url": "a.png"}}]
    rows = [
        {"messages": [{"role": "user", "content": "fine"}]},
        {"messages": [{"role": "user", "content": "cut \ud83c"}]},
        {"messages": [{"role": "user", "content": image}]},
        {"messages": [{"role": "user", "content": "a"}], "tools": ["water"]},
        {"messages": 5},
    ]
    table = tokenmill.perplexity(
        write_lines(tmp_path / "a.jsonl", map(json.dumps, rows)), LLAMA
    ).table
    causes = ["half of a character", "content is not text", "tools are not", "not a list of chat"]
    for error, cause in zip(table["_error"].to_pylist()[1:], causes, strict=True):
        assert cause in error
    kept = [json.loads(text) for text in table["messages"].to_pylist()]
    assert kept == [row["messages"] for row in rows]
