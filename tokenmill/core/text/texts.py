"""Many texts as one array of UTF-8, with no Python object for each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.ragged import Ragged, side_by_side


class Texts(Sequence[str]):
    """Code that wants strings can read it as a list of them."""

    def __init__(self, utf8: Ragged) -> None:
        self.utf8 = utf8

    @staticmethod
    def of(texts: Sequence[str]) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        return Texts(Ragged.of_bytes(list(map(str.encode, texts))))

    def __len__(self) -> int:
        return len(self.utf8)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return Texts(self.utf8.take(np.array(rows, np.int64)))
        return self.utf8.row(rows).tobytes().decode()

    def __iter__(self) -> Iterator[str]:
        data = self.utf8.values.data
        for start, end in pairwise(self.utf8.offsets.tolist()):
            yield str(data[start:end], "utf-8")


def joined_texts(*parts: str | Sequence[str]) -> Sequence[str]:
    """Row by row. A part that is one string stands in every row."""
    count = max(len(part) for part in parts if not isinstance(part, str))
    parts = tuple(part for part in parts if part != "")
    if len(parts) == 1:
        return parts[0]
    columns = []
    for part in parts:
        if isinstance(part, str):
            columns.append(Ragged.repeated(np.frombuffer(part.encode(), np.uint8), count))
        else:
            columns.append(Texts.of(part).utf8)
    return Texts(side_by_side(columns))
