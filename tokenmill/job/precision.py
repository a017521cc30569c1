"""Choose the arithmetic that a job computes in."""

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.job.job import Job
from tokenmill.tasks.settings import EmbedSettings


def choose(model: ModelFile, job: Job, precision: str, threads: int) -> Arithmetic:
    settings = job.settings if isinstance(job.settings, EmbedSettings) else None
    if precision in ("exact", "high") or job.task not in ("embed", "perplexity"):
        return Arithmetic(precision)
    from tokenmill.core.precision.ladder import choose_arithmetic

    return choose_arithmetic(model, precision, settings, threads)
