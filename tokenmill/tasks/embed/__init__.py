"""The embed task: its declaration and its options."""

from dataclasses import dataclass

from tokenmill.options import ADD_EOS, Options, option
from tokenmill.tasks.declaration import Declaration


@dataclass(frozen=True)
class VectorOptions(Options):
    """How a row becomes a vector."""

    add_eos: bool | None = ADD_EOS.field()
    prompt: str | None = option(str, "Text to put before each row.", loaded=True)
    prompt_name: str | None = option(
        str, "One of the prompts that the model stores, such as query.", loaded=True
    )
    max_tokens: int | None = option(int, "The longest input. Default: the model's.", loaded=True)
    long: str | None = option(
        ("truncate", "chunk", "average", "error"),
        "What to do with longer rows. Default: truncate; chunk if the input has documents.",
        loaded=True,
    )
    overlap: int | None = option(
        int, "Tokens that neighbouring chunks share. Default: 0.", least=0, loaded=True
    )
    pooling: str | None = option(
        ("cls", "mean", "last", "max", "none"), "Default: the model's.", loaded=True
    )
    normalize: bool | None = option(
        bool, "Scale to unit length. Default: the model's pipeline, else on.", loaded=True
    )
    dimensions: int | None = option(int, "Keep the first N dimensions.", loaded=True)


@dataclass(frozen=True)
class EmbedOptions(VectorOptions):
    dtype: str | None = option(
        ("float32", "float16", "int8", "binary"), "Default: float32.", loaded=True
    )
    query_prompt: str | None = option(
        str, "Stored with the job, for its queries. Default: the model's query prompt.", loaded=True
    )
    fill: float | None = option(float, "The value that failed rows get in a .npy file.")


EMBED = Declaration(
    name="embed",
    help="Embed each row of a corpus.",
    docstring="""Embed `data`: paths, a list, or an Arrow, pandas, Polars or `datasets` object.

    Without an `output`, the results are in the summary's `table`.
    """,
    implementation="tokenmill.tasks.embed.task:EmbedTask",
    options=EmbedOptions,
    default_precision="auto",
)
