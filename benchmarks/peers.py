"""Run tokenmill and its peers side by side on two cores, and check the speed targets.

    python benchmarks/peers.py DATA WORK --peers-python PYTHON --llama-cpp BIN [--only minilm]

docs/benchmarks.md says how to get the data and the peers. Run nothing else meanwhile.
"""

import argparse
import html
import json
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from contenders import (
    STEADY_SECONDS,
    Result,
    Workload,
    best,
    run_llama_cpp,
    run_peer,
    run_tokenmill,
)
from measuring import GPT2, MINILM, SMOLLM, paragraphs, sentences, verdict

from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import cosines

ENCODER_PEERS = [
    "PyTorch bf16",
    "ONNX Runtime f32",
    "ONNX Runtime int8",
    "OpenVINO bf16",
    "OpenVINO int8",
]
PEERS = {
    "minilm": ["sentence-transformers default", *ENCODER_PEERS],
    "bert": [peer for peer in ENCODER_PEERS if peer != "ONNX Runtime f32"],
    "smol": ["transformers bf16", "OpenVINO bf16", "OpenVINO int8"],
    "gpt2": ["transformers bf16", "OpenVINO bf16", "OpenVINO int8"],
}


def workloads(data: Path, folder: Path) -> dict[str, list[Workload]]:
    short, long, bert = sentences(data), paragraphs(data), "google-bert/bert-base-uncased"
    wiki = [
        (data / "wiki.test.raw").read_text("utf-8")[:size] for size in (36_500, 37_500)
    ]  # 16 windows
    return {
        "minilm": [
            Workload("MiniLM sentences", "embed", MINILM, short, folder / "minilm"),
            Workload("MiniLM paragraphs", "embed", MINILM, long[:320], folder / "minilm"),
        ],
        "bert": [
            Workload("bert-base sentences", "embed", bert, short[::4], folder / "bert"),
            Workload("bert-base paragraphs", "embed", bert, long[:64], folder / "bert"),
        ],
        "smol": [Workload("SmolLM2-135M", "perplexity", SMOLLM, wiki[:1], folder / "smol")],
        "gpt2": [Workload("gpt2", "perplexity", GPT2, wiki[1:], folder / "gpt2")],
    }


def kernel_rate(format: type) -> float:
    """Multiplications a second of the product kernel alone, on one core, with all in cache."""
    from tokenmill.core.backends.cpu.kernels.linear import STORE, multiply
    from tokenmill.core.backends.cpu.scratch import Scratch

    rows, inputs, outputs, get = 120, 2304, 128, Scratch().get
    codes, panels = (
        get("c", rows + 8, inputs, format),
        get("p", outputs // 64, 16 * inputs * format().itemsize, np.int32),
    )
    arguments = (
        codes,
        get("r", 2, rows + 8),
        panels,
        get("t", outputs // 64, 192).reshape(-1, 3, 64),
        0,
        0,
        0.0,
        0,
        STORE,
        get("o", rows, outputs),
    )
    seconds = []
    for _ in range(2000):
        began = time.perf_counter()
        multiply(*arguments)
        seconds.append(time.perf_counter() - began)
    return rows * inputs * outputs / min(seconds)


def measure(
    key: str, works: list[Workload], options: argparse.Namespace
) -> dict[str, dict[str, dict]]:
    runs: dict[str, dict[str, list[Result]]] = {work.name: defaultdict(list) for work in works}
    references, eight_bits = {}, "auto" if key == "minilm" else "fast"
    for work in works:
        work.folder.mkdir(parents=True, exist_ok=True)
        references[work.name] = run_tokenmill(work, "exact", 0, 2).answer
        work.seconds = work.tokens / run_tokenmill(work, "high", 0, 2).tokens_per_second
        if key == "minilm":
            run_tokenmill(work, "high", 0, 2, avx2=True)  # compiles
            narrower = run_tokenmill(work, "high", 2, 1, STEADY_SECONDS / 2, avx2=True)
            runs[work.name]["tokenmill high, AVX2"].append(narrower)
        if key != "bert":
            runs[work.name]["llama.cpp"].append(run_llama_cpp(options.llama_cpp, work))
    # A shared machine's speed drifts, so the close contenders take turns, and the median counts.
    for turn in range(options.rounds):
        for work, precision in product(works, ("high", eight_bits)):
            here = run_tokenmill(work, precision, 0, 2, STEADY_SECONDS)
            # Longer, as the workers start a moment apart.
            on_ray = run_tokenmill(work, precision, 2, 1, 3 * STEADY_SECONDS)
            runs[work.name][f"tokenmill {here.precision}"].append(best([here, on_ray]))
            if work is works[0] and precision == "auto":
                alone = run_tokenmill(work, precision, 1, 1, STEADY_SECONDS)
                runs[work.name]["tokenmill, two workers"].append(on_ray)
                runs[work.name]["tokenmill, one worker"].append(alone)
        for peer in reversed(PEERS[key]):
            if turn == 0 or peer.startswith("OpenVINO"):
                for work, run in zip(
                    works, run_peer(options.peers_python, peer, works), strict=True
                ):
                    runs[work.name][peer].append(run)

    model = open_model(works[0].model).transformer
    products = model.products_per_token + (model.output.size / 2 if model.output else 0)
    limits = {
        "high": 2 * kernel_rate(np.int16) / products,
        "fast": 2 * max(kernel_rate(np.uint8), kernel_rate(np.int8)) / products,
    }

    def row(name: str, rounds: list[Result], right: np.ndarray | float) -> dict:
        result = sorted(rounds, key=lambda run: run.tokens_per_second)[len(rounds) // 2]
        error = None
        if result.answer is not None:
            error = (
                abs(result.answer / right - 1)
                if isinstance(right, float)
                else float(1 - cosines(result.answer, right).min())
            )
        share = (
            result.tokens_per_second / limits[result.precision]
            if name in ("tokenmill high", "tokenmill fast")
            else None
        )
        return {
            "rate": result.tokens_per_second,
            "rounds": [run.tokens_per_second for run in rounds],
            "layout": result.layout,
            "MB": result.megabytes,
            "error": error,
            "share": share,
        }

    return {
        work: {name: row(name, r, references[work]) for name, r in found.items()}
        for work, found in runs.items()
    }


def targets(work: str, rows: dict[str, dict]) -> list[str]:
    rate = {name: row["rate"] for name, row in rows.items()}
    peers = {name: value for name, value in rate.items() if not name.startswith("tokenmill")}
    high, fastest = rate["tokenmill high"], max(peers.values())
    fast = rate.get("tokenmill fast", rate.get("tokenmill mixed", high))
    if "transformers bf16" in peers:
        checks = [
            ("high / transformers bf16", high / peers["transformers bf16"], 1.4),
            ("high / llama-perplexity", high / peers["llama.cpp"], 2),
            ("high / OpenVINO bf16", high / peers["OpenVINO bf16"], 1.15),
            ("fast / OpenVINO bf16", fast / peers["OpenVINO bf16"], 2),
            ("high / fastest peer", high / fastest, 1.15),
            ("fast / fastest peer", fast / fastest, 2),
        ]
    elif "sentence-transformers default" in peers:
        checks = [
            ("default / fastest peer", fast / fastest, 2),
            ("high / sentence-transformers", high / peers["sentence-transformers default"], 4),
            ("high / OpenVINO bf16", high / peers["OpenVINO bf16"], 1.3),
            (
                "AVX2 high / ONNX Runtime f32",
                rate["tokenmill high, AVX2"] / peers["ONNX Runtime f32"],
                1,
            ),
        ]
        if "tokenmill, one worker" in rate:
            checks.append(
                (
                    "two workers / one",
                    rate["tokenmill, two workers"] / rate["tokenmill, one worker"],
                    1.9,
                )
            )
    else:
        accurate = max(value for name, value in peers.items() if rows[name]["error"] < 0.01)
        checks = [
            ("fast / fastest accurate peer", fast / accurate, 2),
            ("high / OpenVINO bf16", high / peers["OpenVINO bf16"], 1.3),
        ]
    return [verdict(f"{work}, {label}", ratio, target) for label, ratio, target in checks]


def table(work: str, rows: dict[str, dict]) -> list[str]:
    fastest = max(row["rate"] for name, row in rows.items() if not name.startswith("tokenmill"))
    scores = "transformers bf16" in rows
    lines = [
        f"| {work} | Tokens/s | Spread | Ratio | {'Error' if scores else 'Worst cosine'} | Peak MB "
        "| Of limit | Layout |",
        "|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    for name, row in sorted(rows.items(), key=lambda item: -item[1]["rate"]):
        error = (
            ""
            if row["error"] is None
            else f"{row['error']:.3%}"
            if scores
            else f"{1 - row['error']:.6f}"
        )
        share = f"{row['share']:.0%}" if row["share"] else ""
        spread = f"{np.ptp(row['rounds']) / row['rate']:.0%}" if len(row["rounds"]) > 1 else ""
        if "worker" not in name:
            lines.append(
                f"| {name} | {row['rate']:,.0f} | {spread} | {row['rate'] / fastest:.2f} | "
                f"{error} | {row['MB']:,.0f} | {share} | {row['layout']} |"
            )
    return [*lines, ""]


def chart(results: dict[str, dict[str, dict]]) -> str:
    shapes, y = [], 0
    for work, rows in results.items():
        shown = {name: row["rate"] for name, row in rows.items() if "," not in name}
        shapes.append(
            f'<text x="10" y="{(y := y + 26)}" font-weight="bold">{html.escape(work)}, tokens a '
            "second</text>"
        )
        for name, rate in sorted(shown.items(), key=lambda item: -item[1]):
            y, width = y + 18, 400 * rate / max(shown.values())
            colour = "#2f6fb3" if name.startswith("tokenmill") else "#aab2ba"
            shapes.append(f'<text x="195" y="{y}" text-anchor="end">{html.escape(name)}</text>')
            shapes.append(
                f'<rect x="200" y="{y - 11}" width="{width:.0f}" height="14" '
                f'fill="{colour}"/><text x="{205 + width:.0f}" y="{y}">{rate:,.0f}</text>'
            )
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="670" height="{y + 16}" '
        'font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a folder for exported models and results")
    parser.add_argument("--peers-python", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--only", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    stored = options.work / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    for key, works in workloads(options.data, options.work.absolute()).items():
        if key in options.only:
            results |= measure(key, works, options)
            stored.write_text(json.dumps(results, indent=1))
    for work, rows in results.items():
        print(*table(work, rows), *targets(work, rows), "", sep="\n")
    (options.work / "speed.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
