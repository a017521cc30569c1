"""The perplexity task: its declaration and its options."""

import os
from dataclasses import dataclass

from tokenmill.options import Options, column_name, option
from tokenmill.tasks.declaration import Declaration, InputFlag


@dataclass(frozen=True)
class ScoringOptions(Options):
    """Which tokens are scored, and with what history."""

    protocol: str | None = option(
        ("document", "llama.cpp", "hf", "lm-eval"),
        "Which tokens are scored. Default: document.",
        loaded=True,
    )
    context: int | None = option(
        int,
        "Tokens in a window.",
        least=2,
        aliases=("-c", "--ctx-size"),  # as llama-perplexity spells it
        loaded=True,
    )
    stride: int | None = option(
        int, "Tokens from one window to the next. Default: the context.", loaded=True
    )
    chunks: int | None = option(int, "Score only the first N windows of a joined corpus.")
    prompt_column: str | None = option(
        str, "Score each row as the completion of this column.", parse=column_name, loaded=True
    )
    chat_turns: str | None = option(
        ("all", "assistant"), "Which turns of a chat are scored. Default: all.", loaded=True
    )
    report: str | None = option(os.PathLike, "Write an HTML report to this file.")


@dataclass(frozen=True)
class PerplexityOptions(ScoringOptions):
    group_by: str | None = option(str, "Also report perplexity for each value of this column.")
    per_token: bool | None = option(
        bool, "Also write each scored token and its log-probability.", about_output=True
    )


LLAMA_CPP_FILE = InputFlag(
    ("-f", "--file"), "A text file to score as llama-perplexity does.", {"protocol": "llama.cpp"}
)

PERPLEXITY = Declaration(
    name="perplexity",
    help="Score a corpus with a language model.",
    docstring="Score `data`, which is as for `embed`, with a language model.",
    implementation="tokenmill.tasks.perplexity.task:PerplexityTask",
    options=PerplexityOptions,
    needs_output=False,
    input_flag=LLAMA_CPP_FILE,
)
