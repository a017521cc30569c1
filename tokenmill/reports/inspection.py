"""What `describe.inspect` found, as a person reads it in a terminal."""

from collections.abc import Iterator
from typing import Any

from tokenmill.progress import file_size, printable
from tokenmill.reports.columns import aligned


def inspection_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield from aligned(list(_model_rows(facts)), left=2)
    for task, found in facts["tasks"].items():
        yield ""
        yield from _task_lines(task, found)
    yield ""
    for problem in facts["problems"]:
        yield f"Problem: {printable(problem)}"
    if not facts["problems"]:
        yield "No problems found."


def _model_rows(facts: dict[str, Any]) -> Iterator[list[str]]:
    types = ", ".join(f"{count} {name}" for name, count in facts["tensor_types"].items())
    yield ["Model", facts["model"]]
    yield ["File", f"{facts['path']} ({file_size(facts['bytes'])})"]
    yield ["Architecture", f"{facts['architecture']}, {facts['parameters']:,} parameters ({types})"]
    if "layers" in facts:
        shape = f"{facts['layers']} layers, width {facts['width']:,}"
        yield ["Shape", f"{shape}, context {facts['context_length']:,}"]
    vocabulary = f"{facts['vocabulary']}, {facts['vocabulary_size']:,} tokens"
    if facts["pre_tokenizer"]:
        vocabulary += f", split as {facts['pre_tokenizer']}"
    yield ["Vocabulary", vocabulary]
    yield ["Start token", _special_token(facts, "bos")]
    yield ["End token", _special_token(facts, "eos")]
    yield ["Chat template", "yes" if facts["chat_template"] else "no"]
    yield ["Prompts", ", ".join(facts["prompts"]) or "none"]


def _special_token(facts: dict[str, Any], name: str) -> str:
    token_id = facts[f"{name}_id"]
    spelling = facts.get(name) or ""
    token = "none" if token_id is None else f"{spelling} ({token_id})"
    added = "added" if facts[f"add_{name}"] else "not added"
    origin = facts["origins"][f"add_{name}"]
    return f"{token}, {added} (from {origin})"


def _task_lines(task: str, found: dict[str, Any]) -> Iterator[str]:
    if "refused" in found:
        yield f"{task}: refused. {printable(found['refused'])}"
        return
    rows = []
    for name, value in found["settings"].items():
        if name in found["origins"]:
            rows.append([name, repr(value), f"from {found['origins'][name]}"])
    yield f"{task}:"
    for line in aligned(rows, left=3):
        yield f"  {line}"
