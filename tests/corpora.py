"""A small corpus that changes at random, and a check of the lists of changes that follow."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
from support import read, texts

SUFFIXES = (".jsonl", ".jsonl.gz", ".parquet")
LONG_TEXT = " ".join(texts(4, seed=1))


class ChangingCorpus:
    """Each row has an `id` of its own. Texts repeat, and some are long or null."""

    def __init__(self, folder, seed, files=3):
        self.folder = folder
        self.chance = random.Random(seed)
        self.files = {}
        self._texts = [*texts(60, seed), *5 * ["Said again."], *3 * [LONG_TEXT], None]
        self._last_id = 0
        for _ in range(files):
            self.add_file()

    def change(self, times=3):
        edits = [self.insert, self.delete, self.rewrite, self.relabel, self.swap, self.widen]
        for _ in range(times):
            path = self.chance.choice(list(self.files))
            if self.chance.random() < 0.25:
                self.chance.choice([self.add_file, self.remove_file, self.rename_file])()
            else:
                rows = self.files[path]
                self.chance.choice(edits)(rows, self.chance.randrange(len(rows)))
                self._write(path, rows)

    def insert(self, rows, place):
        rows.insert(place, self._new_row())

    def delete(self, rows, place):
        if len(rows) > 2:
            del rows[place]

    def rewrite(self, rows, place):
        rows[place]["text"] = f"Now {self.chance.choice(self._texts)}"

    def relabel(self, rows, place):
        rows[place]["label"] += 1

    def swap(self, rows, place):
        rows.insert(0, rows.pop(place))

    def widen(self, rows, place):
        """A wider type, a new column, or a new field of one."""
        members = [{"label": 0.5}, {"tags": ["a"]}, {"meta": {"a": 1}}, {"meta": {"b": [2]}}]
        rows[place] |= self.chance.choice(members)

    def add_file(self):
        rows = [self._new_row() for _ in range(self.chance.randint(3, 12))]
        self._write(self._new_path(), rows)

    def remove_file(self):
        path = self.chance.choice(list(self.files))
        if len(self.files) > 1:
            del self.files[path]
            path.unlink()

    def rename_file(self):
        path = self.chance.choice(list(self.files))
        path.unlink()
        self._write(self._new_path(), self.files.pop(path))

    def _new_row(self):
        self._last_id += 1
        text = self.chance.choice(self._texts)
        query = self.chance.choice(["Who?", "Where?"])
        return {"id": self._last_id, "text": text, "query": query, "label": self._last_id % 3}

    def _new_path(self):
        name = f"{self.chance.getrandbits(32):08x}{self.chance.choice(SUFFIXES)}"
        return self.folder / self.chance.choice(["a", "b"]) / name

    def _write(self, path, rows):
        self.files[path] = rows
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=4)
        else:
            path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


def without_nulls(value):
    """So that a row is the same under a schema with more columns and fields."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def rows_of(output):
    return [without_nulls(row) for row in read(output).to_pylist()]


def changes_in(path):
    return [without_nulls(line) for line in pq.read_table(path).to_pylist()]


def place(row):
    return row["_file"], row["_row"], row.get("chunk")


def check_by_place(old_rows, lists, new_rows):
    """Apply the lists to an index by `_file` and `_row`. Only added rows come from the new ones."""
    index = {place(row): (row, False) for row in old_rows}  # each with whether it was added
    for path in lists:
        arriving = {}
        for line in changes_in(path):
            if line["change"] == "added":
                arriving[place(line["after"])] = (line["after"], True)
                continue
            row, is_added = index.pop(place(line["before"]))
            assert line["before"].items() <= row.items()
            if line["change"] == "moved":
                assert place(line["before"]) != place(line["after"])
                arriving[place(line["after"])] = (row | line["after"], is_added)
        assert not index.keys() & arriving.keys()
        index |= arriving

    assert len(index) == len(new_rows)
    for new in new_rows:
        row, is_added = index[place(new)]
        assert row.items() <= new.items() if is_added else row == new
