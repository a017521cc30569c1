"""Compare lm-eval's scores through `tokenmill serve` with those of its own `hf` model in float32.

    LM_EVAL_PYTHON benchmarks/lm_eval_scores.py DATA --tokenmill PATH/bin/tokenmill

Run it with a Python that has lm-eval[api], transformers, accelerate and torch. DATA holds
lambada_test.jsonl (OpenAI's LAMBADA), piqa.jsonl (query, choices and gold) and wiki.test.raw.
It exits with 1 if any question's answer differs.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

GPT2 = "openai-community/gpt2"
CONTEXT = 1022
# In nats, and as a share of a long text's sum. Both sides round in float32.
ABSOLUTE_TOLERANCE = 1e-3
RELATIVE_TOLERANCE = 1e-5
ARTICLE_CHARACTERS = 6000  # two windows


def local_task(name: str, rows: list[dict[str, Any]], folder: Path, **config: Any) -> Any:
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    source = {"data_files": {"test": str(path)}, "cache_dir": str(folder)}
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    return common | config


def first_rows(path: Path, count: int) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()[:count]]


def make_tasks(data: Path, folder: Path, questions: int, articles: int) -> list[dict[str, Any]]:
    """The prompts are those of lm-eval's lambada_openai and piqa."""
    lambada = local_task(
        "lambada_local",
        first_rows(data / "lambada_test.jsonl", questions),
        folder,
        output_type="loglikelihood",
        doc_to_text="{{text.split(' ')[:-1]|join(' ')}}",
        doc_to_target="{{' '+text.split(' ')[-1]}}",
    )
    piqa = local_task(
        "piqa_local",
        first_rows(data / "piqa.jsonl", questions),
        folder,
        output_type="multiple_choice",
        doc_to_text="{{query.rstrip()}}",
        doc_to_choice="choices",
        doc_to_target="gold",
    )
    texts = re.split(r"\n = [^=]+ = \n", (data / "wiki.test.raw").read_text("utf-8"))[1:]
    rolling = local_task(
        "wikitext_local",
        [{"text": text[:ARTICLE_CHARACTERS]} for text in texts[:articles]],
        folder,
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="{{text}}",
    )
    return [lambada, piqa, rolling]


@contextmanager
def served(command: str, model: str, precision: str) -> Iterator[str]:
    """The server's address."""
    arguments = ["serve", "-m", model, "--precision", precision, "--port", "0", "--quiet"]
    with subprocess.Popen([command, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                found = re.search(r"Listening on (\S+)", line)
                if found:
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("The server did not start.")
            yield found[1]
        finally:
            server.terminate()


def evaluate(model: str, arguments: dict[str, Any], tasks: list[dict[str, Any]]) -> Any:
    return lm_eval.simple_evaluate(
        model,
        arguments,
        [dict(task) for task in tasks],
        batch_size=1,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )


def answers(samples: list[dict[str, Any]]) -> list[tuple[float, bool | None]]:
    """Each request's log-probability, and whether it is the greedy continuation."""
    found = []
    for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
        for response in sample["filtered_resps"]:
            found.append((response, None) if isinstance(response, float) else tuple(response))
    return found


def grades(samples: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    return sorted((row["doc_id"], row.get("acc"), row.get("acc_norm")) for row in samples)


def compare(task: str, ours: Any, theirs: Any) -> bool:
    our_samples = ours["samples"][task]
    their_samples = theirs["samples"][task]
    pairs = list(zip(answers(our_samples), answers(their_samples), strict=True))
    largest = 0.0
    differing = 0
    for (our_sum, our_greedy), (their_sum, their_greedy) in pairs:
        error = abs(our_sum - their_sum)
        largest = max(largest, error)
        allowed = max(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(their_sum))
        if error > allowed or our_greedy != their_greedy:
            differing += 1
    same_grades = grades(our_samples) == grades(their_samples)
    print(
        f"{task}: {len(pairs)} requests, {differing} differ, the largest difference is "
        f"{largest:.1e} nats, and every question has the same grade: {same_grades}"
    )
    for metric, theirs_value in theirs["results"][task].items():
        if metric.endswith(",none") and "stderr" not in metric:
            ours_value = ours["results"][task][metric]
            name = metric.removesuffix(",none")
            print(f"  {name}: {ours_value:.6f} served, {theirs_value:.6f} hf")
    return same_grades and not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenmill", default="tokenmill", help="The command.")
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--dtype", default="float32", help="Of the hf model.")
    parser.add_argument("--questions", type=int, default=40, help="Of LAMBADA, and of PIQA.")
    parser.add_argument("--articles", type=int, default=1, help="Of WikiText-2.")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        tasks = make_tasks(options.data, Path(folder), options.questions, options.articles)
        with served(options.tokenmill, options.model, options.precision) as address:
            # local-completions takes two tokens off its max_length for a rolling window.
            remote = {"base_url": f"{address}/v1/completions", "max_length": CONTEXT + 2}
            ours = evaluate("local-completions", remote | {"model": options.model}, tasks)
        local = {"pretrained": options.model, "dtype": options.dtype, "max_length": CONTEXT}
        theirs = evaluate("hf", local, tasks)
    agreed = [compare(task["task"], ours, theirs) for task in tasks]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
