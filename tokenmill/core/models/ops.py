"""The operations that a back end offers to models. `backends/reference.py` defines each one."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import Heads, InputEmbedding, LanguageHead, Matrix, Mixture, Norm

# A back end's own type for [token, padded width]. A model can only pass it to an operation.
Activations = TypeVar("Activations")
NLL, KL, SAME_TOP = range(3)  # the measures of `compare_logits`


class Ops(Protocol[Activations]):
    """A back end may reuse memory, so a result does not last:

    - It lasts until the same operation next runs, and may be that run's input.
    - `experts`, `nll`, `top_tokens` and `compare_logits` also end the result of `linear`.
    - `lookup` and `project_input` start a pass, and end every result but those of `copy`.
    - `rope`, `add` and an `add_to` may change their argument and return it. It lasts as before.
    """

    def lookup(
        self, tables: Sequence[Tensor], rows: Sequence[np.ndarray], scale: float = 1.0
    ) -> Activations:
        """The sum of those rows of each table, times `scale`."""

    def project_input(
        self, embedding: InputEmbedding, rows: Sequence[np.ndarray]
    ) -> tuple[Activations, Activations]:
        """The results of `norm` after `lookup`, and of `linear` after that."""

    def linear(
        self,
        x: Activations,
        matrix: Matrix,
        activation: str = "identity",
        add_to: Activations | None = None,
    ) -> Activations: ...

    def norm(self, x: Activations, norm: Norm) -> Activations: ...

    def rope(
        self, qkv: Activations, heads: Heads, table: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> Activations:
        """Norm each query and key head, and rotate it by the token's row of `table`."""

    def attend(
        self, qkv: Activations, source: Matrix, heads: Heads, batch: Batch, wanted_only: bool
    ) -> Activations:
        """`source` is the matrix that made `qkv`. Its format tells how exact this need be."""

    def experts(self, x: Activations, mixture: Mixture, add_to: Activations) -> Activations: ...

    def add(self, residual: Activations, x: Activations) -> Activations: ...

    def take(self, x: Activations, rows: np.ndarray) -> Activations: ...

    def copy(self, x: Activations) -> Activations: ...

    def pool(self, x: Activations, batch: Batch, largest: bool) -> Activations:
        """The mean or the maximum of each sequence's wanted tokens."""

    # These give NumPy arrays, which the caller keeps.

    def to_host(self, x: Activations, width: int) -> np.ndarray:
        """Without the padding."""

    def mean_squares(self, x: Activations, batch: Batch) -> np.ndarray:
        """The mean squared length of each sequence's wanted tokens."""

    def nll(self, hidden: Activations, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        """The negative log-probability of each token's target."""

    def top_tokens(
        self, hidden: Activations, head: LanguageHead, targets: np.ndarray
    ) -> np.ndarray:
        """[token, (the id of the largest logit, that logit less the target's)], in float64."""

    def compare_logits(
        self, hidden: Sequence[Activations], heads: Sequence[LanguageHead], targets: np.ndarray
    ) -> np.ndarray:
        """[token, model, (NLL, KL from the first model, whether its top token is the first's)]"""
