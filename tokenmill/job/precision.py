"""Choose the arithmetic that a job computes in."""

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.job.job import Job
from tokenmill.tasks.settings import EmbedSettings


def choose(model: ModelFile, job: Job, precision: str, threads: int) -> Arithmetic:
    if precision in ("exact", "high") or job.task not in ("embed", "perplexity"):
        return Arithmetic(precision)
    from tokenmill.core.precision.checks import Vectors
    from tokenmill.core.precision.ladder import choose_arithmetic

    settings = job.settings
    vectors = None
    if isinstance(settings, EmbedSettings):
        vectors = Vectors(settings.pooling, settings.dimensions, settings.max_tokens)
    return choose_arithmetic(model, precision, vectors, "cpu", threads)
