"""One file for each task."""

from collections.abc import Sequence

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.job.job import Job
from tokenmill.tasks.base import Task
from tokenmill.tasks.compare import CompareEmbeddings, CompareLanguageModels
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.tasks.perplexity.task import PerplexityTask
from tokenmill.tasks.rerank.task import RerankTask
from tokenmill.tasks.settings import EmbedSettings

_TASKS: dict[str, type[Task]] = {
    "embed": EmbedTask,
    "perplexity": PerplexityTask,
    "rerank": RerankTask,
}


def make_task(job: Job, models: Sequence[ModelFile], threads: int = 1) -> Task:
    comparison = (
        CompareEmbeddings if isinstance(job.settings, EmbedSettings) else CompareLanguageModels
    )
    return _TASKS.get(job.task, comparison)(job, models, threads)
