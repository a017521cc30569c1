"""One file for each task."""

from collections.abc import Sequence

from tokenmill.core.model_file import ModelFile
from tokenmill.core.settings import EmbedSettings
from tokenmill.job import Job
from tokenmill.workers.tasks.base import Task
from tokenmill.workers.tasks.compare import CompareEmbeddings, CompareLanguageModels
from tokenmill.workers.tasks.embed import EmbedTask
from tokenmill.workers.tasks.perplexity import PerplexityTask
from tokenmill.workers.tasks.rerank import RerankTask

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
