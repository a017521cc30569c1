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
    cut_from_unit: bool = False  # normalise before cutting to `dimensions`, and not again after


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
    prompt: str | None = None  # the template's instruction, or else text before each query
    style: str | None = None  # as the user chose it
    answers: tuple[int, int] | None = None  # the tokens for yes and no, where there is no head


TaskSettings = EmbedSettings | ScoreSettings | RankSettings
