"""What an embed job computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.io.source.units import Sizing
from tokenmill.tasks.settings import NO_LIMIT, NpyMatrix, Settings


@dataclass(frozen=True)
class EmbedSettings(Settings):
    pooling: str
    normalize: bool
    max_tokens: int
    dimensions: int
    long: str = "truncate"
    overlap: int = 0
    prompt: str = ""
    pool_prompt: bool = True
    dtype: str = "float32"
    cut_from_unit: bool = False  # normalise before cutting to `dimensions`, and not again after

    @property
    def reads_whole_rows(self) -> bool:
        return self.long in ("chunk", "average")

    @property
    def stored_type(self) -> str:
        """As NumPy names it. Binary vectors have eight dimensions in a byte."""
        return "uint8" if self.dtype == "binary" else self.dtype

    @property
    def stored_width(self) -> int:
        return (self.dimensions + 7) // 8 if self.dtype == "binary" else self.dimensions

    @property
    def sizing(self) -> Sizing:
        most_tokens = NO_LIMIT if self.reads_whole_rows else self.max_tokens
        return Sizing(most_tokens, long_tokens=NO_LIMIT)

    @property
    def chunked(self) -> bool:
        return self.long == "chunk"

    @property
    def npy_matrix(self) -> NpyMatrix | None:
        if self.chunked or self.pooling == "none":
            return None
        return NpyMatrix("embedding", self.stored_width, self.stored_type)

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint()
        del settings["cut_from_unit"]  # it follows from the model, normalize and dimensions
        return settings

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        defaults = super().defaults()
        del defaults["cut_from_unit"]
        return defaults

    @classmethod
    def restored_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        if stored["long"] == "chunk":  # a query is one vector
            return {**stored, "long": "truncate", "overlap": None}
        return dict(stored)
