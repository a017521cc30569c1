"""Download a model's data files from the Hugging Face hub. No code and no pickles are fetched."""

import glob
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, IncompleteSnapshotError

from tokenmill.core.gguf_file import split_paths
from tokenmill.errors import RequestError

_MODEL_FILES = [
    "*.json",
    "model*.safetensors",
    "[0-9]*/model.safetensors",
    "vocab.txt",
    "merges.txt",
    "*.jinja",
]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*"]
# A model runs without these, to other results.
_PIPELINE_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")


class Snapshot(NamedTuple):
    path: Path  # the folder, or the one file that was asked for
    files: list[str] | None  # their paths; None if the repository has never been listed here
    unseen: tuple[str, ...] = ()  # in that case, files that matter and that it may have


def download(repo: str, revision: str | None, file: str | None) -> Snapshot:
    """Where the hub cannot be reached, this is whatever its cache holds."""
    if file:
        return _download_gguf(repo, revision, file)
    folder = _snapshot(repo, revision, _MODEL_FILES, _OTHER_FORMATS)
    try:
        listed = huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)
    except CachedRepoTreeNotFoundError:
        return Snapshot(folder, None, _unseen(repo, folder))
    paths = [folder / entry.path for entry in listed]
    return Snapshot(folder, [str(path) for path in paths if path.exists()])


def _download_gguf(repo: str, revision: str | None, file: str) -> Snapshot:
    parts = split_paths(Path(file))
    folder = _snapshot(repo, revision, [glob.escape(part.as_posix()) for part in parts], None)
    for part in parts:
        if not (folder / part).exists():
            raise RequestError(f"The hub repository {repo} has no file {part}.")
    return Snapshot(folder / file, [str(folder / part) for part in parts])


def _snapshot(
    repo: str, revision: str | None, wanted: list[str], ignored: list[str] | None
) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=wanted, ignore_patterns=ignored
        )
    except IncompleteSnapshotError:
        raise RequestError(
            f"The hub's cache holds only some files of {repo}, and the hub cannot be reached; "
            "run this once with the network."
        ) from None
    except Exception as error:  # the hub's own, the HTTP library's or the disk's
        raise RequestError(
            f"The model {repo} is not a local path, and the hub did not provide it "
            f"({type(error).__name__}); check the name, the network and HF_TOKEN."
        ) from None
    return Path(folder)


def _unseen(repo: str, folder: Path) -> tuple[str, ...]:
    """The cache also records the files that a library asked for and the repository lacked."""
    names = ["modules.json", "tokenizer_config.json"]
    if (folder / "modules.json").exists():
        names += _PIPELINE_FILES
    unseen = []
    for name in names:
        if huggingface_hub.try_to_load_from_cache(repo, name, revision=folder.name) is None:
            unseen.append(name)
    return tuple(unseen)
