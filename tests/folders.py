"""Copies of the tiny model folders, with changes. The scripts that make fixtures use this too."""

import json
import shutil
from pathlib import Path

TINY = Path(__file__).parent / "fixtures/tiny"
ABSENT = "(absent)"


def changed_copy(folder, name, changes=()):
    """By file: a dict updates its JSON, a list or a text replaces it, and None removes it."""
    shutil.copytree(TINY / name, folder)
    for file, change in dict(changes).items():
        change_file(folder / file, change)
    return folder


def change_file(path, change):
    if change is None:
        path.unlink()
        return
    if isinstance(change, dict):
        before = json.loads(path.read_bytes()) if path.exists() else {}
        change = {key: value for key, value in (before | change).items() if value != ABSENT}
    path.parent.mkdir(exist_ok=True)
    path.write_text(change if isinstance(change, str) else json.dumps(change), "utf-8")
