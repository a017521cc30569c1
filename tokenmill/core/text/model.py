"""What tokenizing needs of a model. `ModelFile` provides it, from the layer above."""

from typing import Protocol

from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.text.splitter import Splitter


class TextModel(Protocol):
    file: GGUFFile
    label: str

    @property
    def splitter(self) -> Splitter: ...

    @property
    def prompts(self) -> dict[str, str]: ...

    @property
    def vocabulary_size(self) -> int: ...
