"""How Qwen3-Reranker scores a pair, and how its published models are known.

Its files describe an ordinary language model. The prompt and the answers are on its model card.
"""

from tokenmill.core.models.conversion.base import PromptedReranker

STYLE = "qwen3"
INSTRUCTION_MARK = "<Instruct>: "
TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
TURN_TOKENS = ("<|im_start|>", "<|im_end|>")
ANSWERS = ("yes", "no")
MAX_TOKENS = 8192

PUBLISHED = PromptedReranker(
    template=TEMPLATE,
    answers=ANSWERS,
    max_tokens=MAX_TOKENS,
    hub_ids=("qwen/qwen3-reranker-0.6b", "qwen/qwen3-reranker-4b", "qwen/qwen3-reranker-8b"),
    weights=(  # of the 0.6B and the 4B model
        {1191588280: "27cd75a405b9c1b46b59abfd88aaa209e6fed2a1972cde9b70e7659537c5e65b"},
        {
            4058781760: "cf2e87cbf71fa628961532232e04dd6c19702a0a057f5e2aff95ea1aca4fd488",
            3984833200: "78946d22b7f6456ea7a5358dbdf3982de36c5bac1f166a5fd58e18e31db8048a",
        },
    ),
)


def split_at_instruction(template: str) -> tuple[str, str, str] | None:
    """What comes before the template's instruction, the instruction, and what comes after it."""
    before, mark, rest = template.partition(INSTRUCTION_MARK)
    instruction, query_line, after = rest.rpartition("\n<Query>: ")
    if not query_line:
        return None
    return before + mark, instruction, query_line + after
