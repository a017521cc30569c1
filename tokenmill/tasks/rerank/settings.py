"""What a rerank job computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.core.models import qwen3_reranker
from tokenmill.io.source.units import Sizing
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
        """A template is stored with its instruction in it. The style and the answers follow."""
        template = self.template
        prompt = self.prompt
        parts = qwen3_reranker.split_at_instruction(template or "")
        if parts and prompt is not None:
            opening, _, closing = parts
            template = opening + prompt + closing
            prompt = None
        return {
            "pooling": self.pooling,
            "max_tokens": self.max_tokens,
            "prompt": prompt,
            "rerank_template": template,
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {"prompt": None, "rerank_template": None}

    @classmethod
    def restored_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(stored)
        parts = qwen3_reranker.split_at_instruction(stored["rerank_template"] or "")
        if parts:
            opening, instruction, closing = parts
            options["prompt"] = instruction
            usual = qwen3_reranker.TEMPLATE
            if usual.startswith(opening) and usual.endswith(closing):
                options["rerank_style"] = qwen3_reranker.STYLE
        return options
