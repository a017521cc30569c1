"""A job may be killed after any of its writes. It gets no chance to tidy up, as it does at Ctrl-C.

benchmarks/kills.py does the same with real signals. TOKENMILL_TEST_FAULTS=100 tries every write.
"""

import os
import random
import shutil
import threading
from contextlib import contextmanager

import pytest
from corpora import ChangingCorpus, check_by_place, rows_of
from support import BERT, read

import tokenmill
from tokenmill.io.location import Location

OPTIONS = {"workers": 0, "threads": 1, "precision": "high", "shard_rows": 8}


class Kills:
    """Copies of the folder that holds an output, as a kill after each write would leave it."""

    def __init__(self, tmp_path, name="out"):
        self.corpus = ChangingCorpus(tmp_path / "in", seed=0)
        self.folder = tmp_path / "live"
        self.folder.mkdir()
        self.output = self.folder / name
        self.state = self.output if name == "out" else self.folder / f"{name}.tokenmill"
        self.copies = []
        self._tmp_path = tmp_path

    def embed(self, **options):
        return tokenmill.embed(self.corpus.folder, BERT, self.output, **OPTIONS | options)

    def fresh_rows(self):
        return tokenmill.embed(self.corpus.folder, BERT, **OPTIONS).table

    @contextmanager
    def recording(self):
        move = Location.move
        delete = Location.delete
        committing = Location.committing
        one_at_a_time = threading.RLock()  # several threads move and delete parts

        def move_and_copy(location, target):
            with one_at_a_time:
                move(location, target)
                self._copy_after(target)

        def delete_and_copy(location):
            with one_at_a_time:
                if location.exists():
                    delete(location)
                    self._copy_after(location)

        @contextmanager
        def commit_and_copy(location, **options):
            with committing(location, **options) as file:
                yield file
            self._copy_after(location)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Location, "move", move_and_copy)
            patch.setattr(Location, "delete", delete_and_copy)
            patch.setattr(Location, "committing", commit_and_copy)
            yield

    def _copy_after(self, written):
        """Not the log, which another thread writes."""
        if "_log" not in written.path.removeprefix(str(self.folder)):
            copy = self._tmp_path / f"killed-{len(self.copies)}"
            shutil.copytree(self.folder, copy, ignore=shutil.ignore_patterns("_log"))
            self.copies.append(copy)

    def each(self, most):
        """Put some of the copies in the output's place, in turn."""
        assert len(self.copies) > 10
        most = int(os.environ.get("TOKENMILL_TEST_FAULTS", most))
        for copy in random.Random(0).sample(self.copies, min(most, len(self.copies))):
            shutil.rmtree(self.folder)
            shutil.copytree(copy, self.folder)
            yield copy

    def lists(self):
        return sorted(self.state.glob("_changes/*"))

    def published(self):
        """What a reader finds who waits for _SUCCESS, or None."""
        if not (self.state / "_SUCCESS").exists():
            return None
        return [read(self.output), *map(read, self.lists())]

    def leftovers(self):
        return [path.name for path in self.state.glob("_[psw]*") if path.is_dir()]


def changed_after_a_run(tmp_path, name="out"):
    kills = Kills(tmp_path, name)
    kills.embed()
    kills.corpus.change(times=5)
    return kills


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_killed_refresh_ends_as_an_undisturbed_one(tmp_path, name):
    kills = changed_after_a_run(tmp_path, name)
    before = kills.published()
    with kills.recording():
        undisturbed = kills.embed(refresh=True)
    after = kills.published()
    assert after[0].equals(kills.fresh_rows())
    assert len(after) == 2

    for copy in kills.each(10):
        if name == "out":
            assert kills.published() in (before, None, after), copy
        else:  # the file is always whole, and its list follows it
            assert [read(kills.output), *map(read, kills.lists())] in (before, after[:1], after), (
                copy
            )
        summary = kills.embed(refresh=True)
        assert kills.published() == after, copy
        assert summary.rows_computed <= undisturbed.rows_computed, copy
        assert not kills.leftovers(), copy


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_inputs_may_change_again_after_a_kill(tmp_path, name):
    kills = changed_after_a_run(tmp_path, name)
    old_rows = rows_of(kills.output)
    with kills.recording():
        kills.embed(refresh=True)
    kills.corpus.change(times=5)
    expected = kills.fresh_rows()

    for copy in kills.each(10):
        summary = kills.embed(refresh=True)
        assert read(kills.output).equals(expected), copy
        assert len(kills.lists()) == summary.revision - 1, copy
        check_by_place(old_rows, kills.lists(), rows_of(kills.output))


@pytest.mark.parametrize("refresh", [False, True])
def test_a_killed_array_ends_as_an_undisturbed_job(tmp_path, refresh):
    kills = changed_after_a_run(tmp_path) if refresh else Kills(tmp_path)
    before = kills.published()
    shares = ["0/3", "1/3", "2/3"]
    with kills.recording():
        for share in shares:
            kills.embed(array=share, refresh=refresh)
    after = kills.published()
    assert after[0].equals(kills.fresh_rows())

    chance = random.Random(0)
    for copy in kills.each(4):
        assert kills.published() in (before, None, after), copy
        for share in chance.sample(shares, 3):
            kills.embed(array=share, refresh=refresh)
        assert kills.published() == after, copy
        assert not kills.leftovers(), copy
