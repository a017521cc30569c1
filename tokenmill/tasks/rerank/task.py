"""The rerank task."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tokenmill.errors import RowError
from tokenmill.tasks.base import Rows, Task, results
from tokenmill.tasks.settings import RankSettings
from tokenmill.tasks.totals import Totals


class RerankTask(Task):
    def fields(self) -> dict[str, pa.DataType]:
        return {"score": pa.float32(), "truncated": pa.bool_()}

    def compute(self, rows: Rows) -> pa.Table:
        from tokenmill.tasks.rerank.ranking import rank

        assert isinstance(self.job.settings, RankSettings)
        found = rank(
            self.backend, self.tokenizer, self.job.settings, rows.seconds or [], rows.values
        )
        good = {index: row for index, row in enumerate(found) if not isinstance(row, RowError)}
        columns = {
            name: pa.array([getattr(row, name) for row in good.values()], type)
            for name, type in (self.fields() | {"n_tokens": pa.int64()}).items()
        }
        return results(
            list(good), columns, {i: str(row) for i, row in enumerate(found) if i not in good}
        )

    def count(self, results: pa.Table, totals: Totals, groups: Sequence[str] | None) -> None:
        """Only the counts that every task has."""

    def summarize(self, totals: Totals) -> dict[str, Any]:
        assert isinstance(self.job.settings, RankSettings)
        return {"max_tokens": self.job.settings.max_tokens}
