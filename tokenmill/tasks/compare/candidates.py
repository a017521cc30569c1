"""What both kinds of comparison know of the candidates: the models after the first, or base."""

import os
from collections.abc import Sequence

import msgspec
import pyarrow as pa
from msgspec import UNSET, UnsetType

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.tokenizer import TextSettings
from tokenmill.errors import RequestError
from tokenmill.tasks.presentation import Histogram
from tokenmill.tasks.totals import Bin

PER_CANDIDATE = pa.list_(pa.float64())
WORST_ROWS_CAPTION = "Where a candidate departs most from the base model."


class Candidate(msgspec.Struct, kw_only=True):
    """Its figures are unset if no row could be measured."""

    model: str
    bytes: int
    histogram: list[Bin] | UnsetType = UNSET


def check_vocabularies(models: Sequence[ModelFile], text: TextSettings) -> None:
    if len(models) < 2:
        raise RequestError("compare needs a base model and at least one other; give -m twice.")
    base = models[0]
    uses_vocabulary = not text.ids_in_text and text.replacement is None
    for other in models[1:]:
        same = other.vocabulary_size == base.vocabulary_size
        if same and uses_vocabulary:
            same = base.splitter.same_tokens(other.splitter)
        if not same:
            raise RequestError(
                f"{other.label} and {base.label} have different vocabularies, so they cannot be "
                "compared token by token."
            )


def short_names(base: str, candidates: Sequence[Candidate]) -> list[str]:
    """The base's and each candidate's, without their folders if that tells them apart."""
    labels = [base] + [candidate.model for candidate in candidates]
    names = [os.path.basename(label.rstrip("/")) for label in labels]
    return names if len(set(names)) == len(set(labels)) else labels


def histograms(names: list[str], candidates: Sequence[Candidate], measure: str) -> list[Histogram]:
    found = []
    for name, candidate in zip(names, candidates, strict=True):
        if candidate.histogram:
            found.append(Histogram(f"{name}: {measure}", candidate.histogram))
    return found
