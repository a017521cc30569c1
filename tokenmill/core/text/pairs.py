"""Put a query and a document into a reranker's template."""

from tokenmill.core.checkpoint import qwen3_reranker
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.tasks.settings import RankSettings


def template_parts(tokenizer: Tokenizer, settings: RankSettings) -> tuple[str, str]:
    """The template up to its document, with {query} in it, and the rest. Both are marked."""
    mark = tokenizer.splitter.mark_controls
    before, _, after = (settings.template or "").partition("{document}")
    parts = qwen3_reranker.split_at_instruction(before)
    if parts is None or settings.prompt is None:
        return mark(before), mark(after)
    opening, _, closing = parts
    instruction = tokenizer.marked("", settings.prompt)
    return mark(opening) + instruction + mark(closing), mark(after)
