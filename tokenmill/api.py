"""Batch jobs from Python. Keyword options are the command line's, with underscores."""

import os
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Protocol

from tokenmill.errors import RequestError
from tokenmill.progress import Progress, on_stderr
from tokenmill.tasks.registry import check_options, declaration_of

if TYPE_CHECKING:
    import pyarrow as pa

    from tokenmill.loaded_model import Model

PathLike = str | os.PathLike[str]


class Summary(dict[str, Any]):
    """What `--json` prints. Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"This summary has no {name}; it has {', '.join(self)}.") from None

    @cached_property
    def table(self) -> "pa.Table":
        """All results, in memory."""
        import pyarrow as pa

        from tokenmill.io.output.parquet import read_parquet

        store = self.__dict__.get("store")
        if not store or store.output.name.lower().endswith((".npy", ".jsonl")):
            raise RequestError("Only a job that ran, with a Parquet output or none, has a table.")
        files = [store.single_file] if store.single_file else store.part_locations()
        return pa.concat_tables(map(read_parquet, files))

    def __str__(self) -> str:
        from tokenmill.reports.terminal import summary_lines

        return "\n".join(summary_lines(self))


def _run(
    task: str,
    data: Any,
    models: Sequence[PathLike],
    output: PathLike | None,
    progress: bool,
    options: dict[str, Any],
) -> Summary:
    from tokenmill.io.location import Location
    from tokenmill.io.output.store import Store
    from tokenmill.scheduler.run import run_job

    checked = check_options(task, options)
    if checked.query_prompt is not None and output is None and not checked.dry_run:
        raise RequestError("query_prompt is stored with a job's output; give an output.")
    figures, table = run_job(
        task,
        data,
        models,
        output,
        checked,
        on_stderr() if progress else Progress(),
        want_table=True,
    )
    summary = Summary(figures)
    if table is not None:
        summary.table = table
    elif output is not None and not checked.dry_run:
        summary.__dict__["store"] = Store(Location.parse(output))
    return summary


class OneModelFunction(Protocol):
    def __call__(
        self,
        data: Any,
        model: PathLike,
        output: PathLike | None = None,
        *,
        progress: bool = False,
        **options: Any,
    ) -> Summary: ...


class SeveralModelsFunction(Protocol):
    def __call__(
        self,
        data: Any,
        models: Sequence[PathLike],
        output: PathLike | None = None,
        *,
        progress: bool = False,
        **options: Any,
    ) -> Summary: ...


@cache
def batch_function(task: str) -> Any:
    """The function `tokenmill.<task>`, which fits one of the two protocols above."""

    def with_one_model(
        data: Any,
        model: PathLike,
        output: PathLike | None = None,
        *,
        progress: bool = False,
        **options: Any,
    ) -> Summary:
        return _run(task, data, [model], output, progress, options)

    def with_several_models(
        data: Any,
        models: Sequence[PathLike],
        output: PathLike | None = None,
        *,
        progress: bool = False,
        **options: Any,
    ) -> Summary:
        listed = [models] if isinstance(models, str | os.PathLike) else models
        return _run(task, data, listed, output, progress, options)

    declaration = declaration_of(task)
    function = with_several_models if declaration.several_models else with_one_model
    function.__module__ = "tokenmill"
    function.__name__ = task
    function.__qualname__ = task
    function.__doc__ = declaration.docstring
    return function


def load(model: PathLike, **options: Any) -> "Model":
    """A model in this process. `model` may also be an earlier job's output, for its settings."""
    from tokenmill.loaded_model import Model

    return Model(model, **options)
