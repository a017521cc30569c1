"""What the benchmarks share: public corpora, and a watch on memory."""

import bz2
import csv
import json
import re
import threading
from contextlib import suppress
from pathlib import Path

import psutil

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def sentences(data: Path) -> list[str]:
    """The distinct sentences of STS-B's English test split."""
    with (data / "stsb-en-test.csv").open(encoding="utf-8", newline="") as file:
        return list(dict.fromkeys(text for row in csv.reader(file) for text in row[:2]))


def paragraphs(data: Path) -> list[str]:
    """The distinct paragraphs of WikiText-2's test split, without its headings."""
    lines = (line.strip() for line in (data / "wiki.test.raw").read_text("utf-8").splitlines())
    return list(dict.fromkeys(line for line in lines if len(line) > 100 and line[0] != "="))


def read_corpora(data: Path) -> dict[str, list[str]]:
    """WikiText-2's paragraphs, LAMBADA's passages and HellaSwag's contexts with their endings."""
    texts = paragraphs(data)
    for line in (data / "lambada_test.jsonl").read_text("utf-8").splitlines():
        texts.append(json.loads(line)["text"])
    lines = bz2.decompress((data / "hellaswag_val_full.txt.bz2").read_bytes()).decode().split("\n")
    for start in range(0, len(lines) - 5, 6):  # a context, the right ending's number, four endings
        texts.append(" ".join([lines[start], *lines[start + 2 : start + 6]]))
    sentences = []
    for text in texts:
        sentences += re.split(r"(?<=[.?!]) |\n+", text)
    return {"paragraphs": list(dict.fromkeys(texts)), "sentences": list(dict.fromkeys(sentences))}


class MemoryWatch(threading.Thread):
    """Peak memory of this process's descendants, in MB: in all, and the most private to one."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.total = self.private = 0.0
        self.by_name: dict[str, float] = {}
        self._ended = threading.Event()

    def __enter__(self) -> "MemoryWatch":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        while not self._ended.wait(0.5):
            private, mapped = [0.0], [0.0]
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, IndexError):
                    info, name = process.memory_info(), process.cmdline()[0].partition(".")[0]
                    private.append((info.rss - info.shared) / 1e6)
                    mapped.append(info.shared / 1e6)
                    self.by_name[name] = max(self.by_name.get(name, 0), private[-1])
            # Mapped files, such as weights and libraries, are counted once.
            self.total = max(self.total, sum(private) + max(mapped))
            self.private = max(self.private, *private)


def verdict(label: str, ratio: float, target: float) -> str:
    return f"{label}: {ratio:.2f} (target {target:g}) {'met' if ratio >= target else 'MISSED'}"
