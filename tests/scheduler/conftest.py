import pytest

from tokenmill.io.source import stream
from tokenmill.scheduler import plan
from tokenmill.tasks.embed.task import EmbedTask


@pytest.fixture
def a_unit_for_each_file(monkeypatch):
    monkeypatch.setattr(plan, "_TOKENS_PER_FILE", 1 << 40)


@pytest.fixture
def computed(monkeypatch):
    """The texts that the model has been given."""
    seen = []
    prepare = EmbedTask.prepare

    def recorded(task, rows):
        seen.extend(value for value in rows.values if value != "a b")  # which warms it up
        return prepare(task, rows)

    monkeypatch.setattr(EmbedTask, "prepare", recorded)
    return seen


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that have been streamed."""
    names = []
    read_pieces = stream.read_pieces

    def recorded(file, *rest):
        names.append(file.name.rpartition("/")[2])
        return read_pieces(file, *rest)

    monkeypatch.setattr(stream, "read_pieces", recorded)
    return names
