"""What a perplexity job computes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.io.source.units import Sizing
from tokenmill.tasks.settings import NO_LIMIT, Estimation, Settings

JOINED_PROTOCOLS = ("llama.cpp", "hf")  # these make one text of the corpus
_WINDOWS_IN_LONG_ROW = 4
_LONGEST_TIMED_TEXT = 1 << 14


@dataclass(frozen=True)
class ScoreSettings(Settings):
    protocol: str
    context: int
    stride: int
    chunks: int | None = None
    per_token: bool = False
    chat_turns: str = "all"  # or assistant

    @property
    def joined(self) -> bool:
        return self.protocol in JOINED_PROTOCOLS

    @property
    def sizing(self) -> Sizing:
        long_tokens = NO_LIMIT if self.joined else _WINDOWS_IN_LONG_ROW * self.context
        return Sizing(NO_LIMIT, long_tokens)

    @property
    def window_tokens(self) -> int:
        return self.context

    def estimation(self) -> Estimation:
        if not self.joined:
            return Estimation(self, longest_text=_LONGEST_TIMED_TEXT)
        return Estimation(
            replace(self, protocol="document", stride=self.context),
            reads_per_token=self.context / self.stride,
            most_tokens=self.chunks * self.context if self.chunks else None,
            longest_text=_LONGEST_TIMED_TEXT,
        )

    @classmethod
    def restored_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(stored)
        if options["chat_turns"] == "all":  # a default that some protocols refuse to be given
            del options["chat_turns"]
        return options
