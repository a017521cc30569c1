"""Download a model's data files from the Hugging Face hub. No code and no pickles are fetched."""

import glob
from pathlib import Path

import huggingface_hub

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


def download(repo: str, revision: str | None, file: str | None) -> Path:
    wanted = (
        [glob.escape(part.as_posix()) for part in split_paths(Path(file))] if file else _MODEL_FILES
    )
    try:
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=wanted,
            ignore_patterns=None if file else _OTHER_FORMATS,
        )
    except Exception as error:  # the hub's own, the HTTP library's or the disk's
        raise RequestError(
            f"The model {repo} is not a local path, and the hub did not provide it "
            f"({type(error).__name__}); check the name, the network and HF_TOKEN."
        ) from None
    if file and not Path(folder, file).exists():
        raise RequestError(f"The hub repository {repo} has no file {file}.")
    return Path(folder, file or "")
