"""What a request asks to have computed. It can go through the queue, or through a batch job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.server.errors import HttpError
from tokenmill.server.models import ServedModel
from tokenmill.tasks.base import Rows, Task


@dataclass(frozen=True)
class Workload:
    model: ServedModel
    input_type: str  # text, ids or chat
    options: dict[str, Any]  # those that the request sets
    rows: Rows
    build_reply: Callable[[pa.Table], Any]  # from results without errors, one for each row

    @property
    def task(self) -> Task:
        return self.model.task(self.input_type, **self.options)

    def reply(self, results: pa.Table) -> Any:
        """What msgspec encodes as the reply. A row that failed fails the request."""
        errors = results["_error"]
        if errors.null_count < len(errors):
            refuse_failed_rows(errors.to_pylist())
        return self.build_reply(results)


def refuse_failed_rows(errors: Sequence[object]) -> None:
    for row, error in enumerate(errors):
        if error:
            raise HttpError(422, f"Input {row} cannot be computed: {error}.")


def given(**options: Any) -> dict[str, Any]:
    """The options that a request did not leave out."""
    return {name: value for name, value in options.items() if value is not None}


def as_rows(inputs: str | list[Any], param: str) -> tuple[list[Any], str]:
    """The rows of OpenAI's four forms of input, and "text" or "ids". A chat is laid out as ids."""
    if isinstance(inputs, str):
        return [inputs], "text"
    kinds = set(map(type, inputs))
    if len(kinds) > 1:
        raise HttpError(422, f"{param} mixes texts, ids and lists; send one kind.", param)
    if kinds in ({int}, {dict}):
        return [inputs], "ids"
    if kinds == {list}:
        return inputs, "ids"
    return inputs, "text"
