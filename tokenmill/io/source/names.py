"""Name each input by its path below a root, so that the corpus can move."""

import posixpath
from collections.abc import Sequence

from tokenmill.io.source.inputs import InputFile


def common_root(folders: Sequence[str]) -> str:
    """Empty if they lie on different storage. Files then go by their full names."""
    storages = {_storage(folder) for folder in folders}
    if len(storages) != 1:
        return ""
    (storage,) = storages
    paths = {folder.removeprefix(storage) or "/" for folder in folders}
    return storage + posixpath.commonpath(list(paths))


def by_name(files: Sequence[InputFile], root: str) -> dict[str, InputFile]:
    return {_name_below(file.name, root): file for file in files}


def _name_below(name: str, root: str) -> str:
    if not root:
        return name
    folder = root.removesuffix("/") + "/"
    if name.startswith(folder):
        return name.removeprefix(folder)
    storage = _storage(root)
    if _storage(name) != storage or not name.startswith(storage + "/"):
        return name
    return posixpath.relpath(name.removeprefix(storage), folder.removeprefix(storage))


def _storage(name: str) -> str:
    """Such as s3://bucket. Empty for a local path."""
    scheme, is_uri, rest = name.partition("://")
    return scheme + is_uri + rest.partition("/")[0] if is_uri else ""
