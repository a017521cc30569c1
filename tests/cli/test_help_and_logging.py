"""The groups of --help, and -v."""

import logging
import re

import pytest
from click.testing import CliRunner
from support import BERT, texts, write_lines

import tokenmill
from tokenmill.cli.commands import cli
from tokenmill.options import flag
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.tasks.registry import TASKS, all_options, options_of


@pytest.mark.parametrize("command", [*TASKS, "run"])
def test_help_lists_each_option_once_with_the_common_ones_first(command):
    text = CliRunner().invoke(cli, [command, "--help"]).output
    titles = re.findall(r"^(\w+) options:$", text, re.MULTILINE)
    assert titles == ["Common", "Task", "Input", "Tokenizer", "Running"]
    common = text[: text.index("Task options:")]
    assert all(name in common for name in ("--model", "--output", "--json", "--verbose"))
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    for name in all_options() if command == "run" else options_of(command):
        assert listed.count(flag(name)) == 1


@pytest.fixture
def logging_task(monkeypatch):
    prepare = EmbedTask.prepare

    def logged(self, rows):
        logging.getLogger("tokenmill.tasks").warning("Read %s", "a\x1b[2Jb")
        return prepare(self, rows)

    monkeypatch.setattr(EmbedTask, "prepare", logged)


def test_verbose_logs_events_with_their_times_to_stderr(logging_task, tmp_path):
    corpus = write_lines(tmp_path / "corpus.txt", texts(3))
    arguments = ["embed", str(corpus), "-m", BERT, "--json", "-o"]
    verbose = CliRunner().invoke(cli, [*arguments, str(tmp_path / "a"), "-v"])
    assert verbose.stdout.startswith("{")
    assert len(verbose.stdout.splitlines()) == 1
    event = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} Read a\\x1b\[2Jb$"
    assert re.search(event, verbose.stderr, re.MULTILINE)
    assert CliRunner().invoke(cli, [*arguments, str(tmp_path / "b")]).stderr == ""


def test_the_library_is_silent(logging_task, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's would take the events
    tokenmill.embed(texts(3), BERT)
    assert capsys.readouterr().err == ""
