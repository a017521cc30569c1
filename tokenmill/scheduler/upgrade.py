"""Carry the plan of an earlier release over to this one, so that its results can be kept.

The inputs are read again with today's readers, and the shards keep their rows. Each stored part
becomes an `OlderPart`, which `Auditor` then checks.
"""

import logging
from collections.abc import Sequence

import pyarrow as pa

from tokenmill.errors import MismatchError
from tokenmill.io.output.manifest import Manifest, OlderPart
from tokenmill.io.output.store import Store
from tokenmill.io.source.corpus import Source, decode_schema
from tokenmill.io.source.schemas import common_type
from tokenmill.scheduler import resume
from tokenmill.scheduler.committed import committed_parts
from tokenmill.scheduler.planner import Planner

logger = logging.getLogger(__name__)


class OutdatedError(MismatchError):
    """It is the same job, but nothing of what an earlier release stored for it can be kept."""


def upgrade(earlier: Manifest, planner: Planner, store: Store) -> Manifest:
    """Nothing of the output changes here."""
    options = planner.options
    planner.check_unchanged(earlier)
    if earlier.rows:
        # By the columns as they were read then, so that only a change of --keep shows.
        asked = resume.kept_schema(planner.job, earlier.sources, options.keep)
        resume.check_kept_names(decode_schema(earlier.kept), asked)

    manifest = planner.new_manifest()
    manifest.fingerprint["precision"] = earlier.fingerprint["precision"]  # such as `auto`
    manifest.inputs = planner.survey([planner.files[source.name] for source in earlier.inputs])
    _check_rows(earlier.inputs, manifest.inputs)
    if earlier.windows:
        manifest.windows = planner.join(manifest.inputs)
        _check_windows(earlier.windows, manifest.windows)
    manifest.kept = earlier.kept
    manifest.keeps_partitions = earlier.keeps_partitions
    if earlier.rows:
        _check_columns(decode_schema(earlier.kept), planner.kept_schema(manifest))

    manifest.shard_ends = list(earlier.shard_ends)
    manifest.shard_rows = earlier.shard_rows
    if earlier.format == 1:  # it did not record the option
        manifest.shard_rows = options.shard_rows or earlier.shard_ends[0]
    manifest.section_tokens = earlier.section_tokens
    manifest.sample_every = earlier.sample_every
    manifest.query_prompt = earlier.query_prompt
    manifest.set_identity()
    planner.progress.begin("Checking what is done")
    manifest.older_parts = _older_parts(earlier, store)
    logger.info(
        "Upgrading a plan of format %d and arithmetic version %d, with %d shards done",
        earlier.format,
        earlier.arithmetic_version,
        len(manifest.older_parts),
    )
    return manifest


def _older_parts(earlier: Manifest, store: Store) -> dict[int, OlderPart]:
    parts = {}
    if store.holds_finished_file():
        for index in range(len(earlier.shard_ends)):
            made_by = earlier.older_parts.get(index) or earlier
            parts[index] = OlderPart(made_by.arithmetic_version)
        return parts
    for index, receipt, crc32 in committed_parts(store, earlier, verify=True):
        parts[index] = OlderPart(receipt.arithmetic_version, receipt.shard, crc32)
    return parts


def _check_rows(before: Sequence[Source], now: Sequence[Source]) -> None:
    for old, new in zip(before, now, strict=False):
        if old.rows != new.rows:
            raise OutdatedError(f"{old.name} is now read as {new.rows:,} rows, not {old.rows:,}")


def _check_windows(before: Source, now: Source) -> None:
    tokens_before = sum(piece.tokens for piece in before.pieces)
    tokens_now = sum(piece.tokens for piece in now.pieces)
    if before.rows != now.rows or tokens_before != tokens_now:
        raise OutdatedError("the joined corpus now has other tokens")


def _check_columns(before: pa.Schema, now: pa.Schema) -> None:
    if before.names != now.names:
        raise OutdatedError(
            f"the input is now read with the columns {resume.listed(now)}, not "
            f"{resume.listed(before)}"
        )
    for old, new in zip(before, now, strict=True):
        if common_type(old.type, new.type) != old.type:
            raise OutdatedError(f"the column {old.name} is now kept as {new.type}")
