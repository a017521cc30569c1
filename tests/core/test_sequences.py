"""Flat sequences and their batches, against plain lists."""

import numpy as np
import pytest

from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.ragged import Ragged


def random_rows(random):
    """Each is (ids, first, last, second segment)."""
    rows = []
    for length in random.integers(1, 9, random.integers(1, 12)):
        first = random.integers(length)
        last = random.integers(first + 1, length + 1)
        rows.append((random.integers(0, 99, length).tolist(), first, last, random.integers(length)))
    return rows


def flat(rows):
    ids, first, last, second_segment = zip(*rows, strict=True)
    tokens = Ragged.of([np.array(row) for row in ids])
    return Sequences(tokens, np.array(first), np.array(last), np.array(second_segment))


def listed(sequences):
    ids = [row.tolist() for row in sequences.tokens.rows()]
    return list(zip(ids, sequences.first, sequences.last, sequences.second_segment, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_sequences_are_sliced_and_taken_as_lists_are(seed):
    random = np.random.default_rng(seed)
    rows = random_rows(random)
    for part in (slice(None), slice(2, 5), slice(5, 2), slice(1, None, 3), slice(-2, 99)):
        assert listed(flat(rows)[part]) == rows[part]
    indices = random.integers(0, len(rows), seed)
    assert listed(flat(rows).take(indices)) == [rows[index] for index in indices]


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_lays_its_sequences_end_to_end(seed):
    rows = random_rows(np.random.default_rng(seed))
    batch = Batch(flat(rows))
    wanted = np.arange(len(batch.ids)) if batch.wanted is None else batch.wanted
    start = 0
    for index, (ids, first, last, second_segment) in enumerate(rows):
        own = slice(start, start + len(ids))
        assert batch.ids[own].tolist() == ids
        assert batch.positions[own].tolist() == list(range(len(ids)))
        assert batch.segments[own].tolist() == [i >= second_segment for i in range(len(ids))]
        assert batch.spans[index].tolist() == [start, len(ids), first, last]
        assert batch.whole_spans[index].tolist() == [start, len(ids), 0, len(ids)]
        assert batch.ids[wanted[slice(*batch.bounds[index])]].tolist() == ids[first:last]
        start += len(ids)
