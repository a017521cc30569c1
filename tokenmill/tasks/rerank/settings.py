"""What a rerank job computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.core.models import qwen3_reranker
from tokenmill.io.source.corpus import Sizing
from tokenmill.tasks.settings import NO_LIMIT, Settings


@dataclass(frozen=True)
class RankSettings(Settings):
    pooling: str
    max_tokens: int
    template: str | None  # with {query} and {document}, for a decoder
    prompt: str | None = None  # the template's instruction, or else text before each query
    style: str | None = None  # as the user chose it
    answers: tuple[int, int] | None = None  # the tokens for yes and no, where there is no head

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.max_tokens, long_tokens=NO_LIMIT)

    def fingerprint(self) -> dict[str, Any]:
        """Without the answers, which follow from the model and the style."""
        return {
            "pooling": self.pooling,
            "max_tokens": self.max_tokens,
            "prompt": self.prompt,
            "rerank_template": self.template,
            "rerank_style": self.style,
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """The style is always stored, since its absence marks a fingerprint of format 1."""
        return {"prompt": None, "rerank_template": None}

    @classmethod
    def restored_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(stored)
        if "rerank_style" in stored:
            return options
        # Format 1 has the prompt and the style only in its template.
        parts = qwen3_reranker.split_at_instruction(stored["rerank_template"] or "")
        if parts:
            opening, instruction, _ = parts
            options["prompt"] = instruction
            if qwen3_reranker.TEMPLATE.startswith(opening):
                options["rerank_style"] = qwen3_reranker.STYLE
        return options
