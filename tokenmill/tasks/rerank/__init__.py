"""The rerank task: its declaration and its options."""

from dataclasses import dataclass

from tokenmill.options import ADD_EOS, Options, column_name, option
from tokenmill.tasks.declaration import Declaration


@dataclass(frozen=True)
class RerankOptions(Options):
    add_eos: bool | None = ADD_EOS.field()
    query_column: str | None = option(
        str, "The column of queries.", parse=column_name, required=True
    )
    prompt: str | None = option(
        str, "Text to put before each query, or a Qwen3 reranker's instruction.", loaded=True
    )
    max_tokens: int | None = option(int, "The longest pair. Default: the model's.", loaded=True)
    pooling: str | None = option(
        ("cls", "mean", "last", "max", "none"),
        "What the classifier head reads. Default: the model's.",
        loaded=True,
    )
    rerank_style: str | None = option(
        ("qwen3",), "Score a plain language model as Qwen3-Reranker does.", loaded=True
    )


RERANK = Declaration(
    name="rerank",
    help="Score each row's document against its query.",
    docstring="Score each row's `column` against its `query_column`.",
    implementation="tokenmill.tasks.rerank.task:RerankTask",
    options=RerankOptions,
)
