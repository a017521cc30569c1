"""Sort rows' errors into a few causes. Unlike a message, a cause holds nothing of its row."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from tokenmill.errors import NOT_FINITE, NULL
from tokenmill.tasks.totals import Totals

_COUNTED_UNDER = "errors"
_OTHER = "other"
# How each cause's messages begin. The first that matches counts, since a row's text may follow.
_CAUSES = {
    "null": re.escape(NULL),
    "tokenizer function": r"the tokenizer function",
    "chat template": r"the chat template",
    "invalid chat": (
        r"the chat |the row's tools|a message|each message|a function_call"
        r"|the value is not a list of chat|the row is not a chat"
    ),
    "invalid JSON": r"the line is not valid JSON",
    "invalid encoding": r"the text is not valid|the column .* (is not valid|only half of a)",
    "wrong number of cells": r"the row has [\d,]+ cells",
    "wrong type": r"the value is not|a query or document is not|the prompt and the completion",
    "no tokens": r"the row has no tokens",
    "too long": r"the row has more than|the prompt and the overlap",
    "not finite": re.escape(NOT_FINITE),
    "poison row": r"the row repeatedly stopped its worker",
    "invalid token id": r"token id |.* is not a token id",
}


def cause_of(error: str) -> str:
    for cause, beginning in _CAUSES.items():
        if re.match(beginning, error):
            return cause
    return _OTHER


def count_errors(errors: Iterable[str], totals: Totals) -> None:
    for error, rows in Counter(errors).items():
        totals.counts[f"{_COUNTED_UNDER}/{cause_of(error)}"] += rows


def counts_of_errors(counts: Mapping[str, int]) -> dict[str, int]:
    return {name: count for name, count in counts.items() if name.startswith(_COUNTED_UNDER)}


def errors_by_cause(totals: Totals) -> dict[str, int]:
    """The commonest first. An earlier release counted no causes, so its errors are `other`."""
    causes = Counter(totals.under(_COUNTED_UNDER))
    causes[_OTHER] += totals.counts["failed_rows"] - causes.total()
    in_order = sorted(causes.items(), key=lambda item: (-item[1], item[0]))
    return {cause: rows for cause, rows in in_order if rows}
