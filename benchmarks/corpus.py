"""Large corpora of natural text, made from the public data. Each is made once, and kept.

python benchmarks/corpus.py DATA WORK
"""

import gzip
import json
import random
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from measuring import read_corpora

MOST_WORDS = 10  # short rows are the hard case for a refresh: they are the cheapest to compute
SENTENCES_IN_A_DOCUMENT = 12
FILES_IN_A_FOLDER = 1000


def distinct_sentences(data: Path, seed: int = 0) -> Iterator[str]:
    """Without end: the first half of a short real sentence, and the second half of another."""
    sentences = [text.split() for text in read_corpora(data)["sentences"]]
    short = [words for words in sentences if 4 <= len(words) <= MOST_WORDS]
    starts = [" ".join(words[: len(words) // 2]) for words in short]
    ends = [" ".join(words[len(words) // 2 :]) for words in short]
    chance = random.Random(seed)
    seen = set()
    while True:
        text = f"{chance.choice(starts)} {chance.choice(ends)}"
        if text not in seen:
            seen.add(text)
            yield text


def json_lines(rows: Iterable[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


@contextmanager
def making(folder: Path) -> Iterator[Path]:
    """An empty folder, which gets its name only when it is complete."""
    unfinished = folder.with_name(folder.name + ".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    yield unfinished
    unfinished.rename(folder)


def sentence_files(data: Path, work: Path, rows: int, files: int = 10) -> Path:
    """A folder of JSONL files, whose rows have an `id` and a `text` that no other row has."""
    folder = work / f"sentences-{rows}-in-{files}"
    if folder.exists():
        return folder
    texts = islice(distinct_sentences(data), rows)
    records = ({"id": number, "text": text} for number, text in enumerate(texts))
    with making(folder) as unfinished:
        for number in range(files):
            path = unfinished / f"{number // FILES_IN_A_FOLDER:03}/{number:06}.jsonl"
            path.parent.mkdir(exist_ok=True)
            path.write_text(json_lines(islice(records, rows // files)))
    return folder


def compressed_file(data: Path, work: Path, size: int = 10**9) -> Path:
    """One JSONL.gz file of `size` compressed bytes. A document is a dozen real sentences."""
    folder = work / f"compressed-{size}"
    name = "documents.jsonl.gz"
    if folder.exists():
        return folder / name
    sentences = read_corpora(data)["sentences"]
    chance = random.Random(0)

    def document(number: int) -> dict:
        text = " ".join(chance.choices(sentences, k=SENTENCES_IN_A_DOCUMENT))
        return {"id": number, "url": f"https://example.com/{number}", "text": text}

    with (
        making(folder) as unfinished,
        (unfinished / name).open("wb") as file,
        gzip.open(file, "wt", compresslevel=1) as stream,
    ):
        written = 0
        while file.tell() < size:
            stream.write(json_lines(map(document, range(written, written + 1000))))
            written += 1000
    return folder / name


def main() -> None:
    data = Path(sys.argv[1])
    work = Path(sys.argv[2])
    print(sentence_files(data, work, 1_000_000))
    print(sentence_files(data, work, 100_000, files=100_000))
    print(sentence_files(data, work, 1_000_000, files=100_000))
    print(compressed_file(data, work))


if __name__ == "__main__":
    main()
