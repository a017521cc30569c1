"""The compare task: its declaration and its options."""

from dataclasses import dataclass

from tokenmill.tasks.declaration import Declaration
from tokenmill.tasks.embed import VectorOptions
from tokenmill.tasks.perplexity import LLAMA_CPP_FILE, ScoringOptions


@dataclass(frozen=True)
class CompareOptions(VectorOptions, ScoringOptions):
    """One set applies to embedding models, and the other to language models."""


COMPARE = Declaration(
    name="compare",
    help="Compare models with the first one, such as quantisations of it.",
    docstring="Compare the other `models` with the first.",
    implementation="tokenmill.tasks.compare.task:CompareTask",
    options=CompareOptions,
    needs_output=False,
    several_models=True,
    input_flag=LLAMA_CPP_FILE,
)
