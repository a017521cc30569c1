"""What a task computes, with every default resolved."""

from dataclasses import dataclass

JOINED_PROTOCOLS = ("llama.cpp", "hf")  # these make one text of the corpus


@dataclass(frozen=True)
class EmbedSettings:
    pooling: str
    normalize: bool
    max_tokens: int
    long: str
    overlap: int
    prompt: str
    pool_prompt: bool
    dimensions: int
    dtype: str


@dataclass(frozen=True)
class ScoreSettings:
    protocol: str
    context: int
    stride: int
    chunks: int | None
    per_token: bool
    chat_turns: str  # all, or assistant

    @property
    def joined(self) -> bool:
        return self.protocol in JOINED_PROTOCOLS


@dataclass(frozen=True)
class RankSettings:
    pooling: str
    max_tokens: int
    template: str | None  # with {query} and {document}, for a decoder


TaskSettings = EmbedSettings | ScoreSettings | RankSettings
