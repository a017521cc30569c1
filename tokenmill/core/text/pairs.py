"""Put a query and a document into a reranker's template."""

from tokenmill.core.models import qwen3_reranker
from tokenmill.core.text.tokenizer import Tokenizer


def template_parts(
    tokenizer: Tokenizer, template: str | None, prompt: str | None
) -> tuple[str, str]:
    """The template up to its document, with {query} in it, and the rest. Both are marked.

    A `prompt` takes the place of the template's own instruction.
    """
    mark = tokenizer.splitter.mark_controls
    before, _, after = (template or "").partition("{document}")
    parts = qwen3_reranker.split_at_instruction(before)
    if parts is None or prompt is None:
        return mark(before), mark(after)
    opening, _, closing = parts
    instruction = tokenizer.marked("", prompt)
    return mark(opening) + instruction + mark(closing), mark(after)
