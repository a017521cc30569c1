"""Find the parts of an output that hold what its manifest plans for them."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.scheduler.plan import Layout, shard_identity

logger = logging.getLogger(__name__)


class CommittedPart(NamedTuple):
    number: int
    receipt: Receipt
    crc32: int | None  # as in `FoundPart`


def committed_parts(store: Store, manifest: Manifest, verify: bool) -> Iterator[CommittedPart]:
    """In order. `verify` reads every byte."""
    unopened = {source.name: InputFile(None, 0, 0) for source in manifest.sources}
    layout = Layout(manifest.sources, unopened)
    for index, receipt, crc32 in store.find_parts(verify):
        if index >= len(manifest.shard_ends):
            continue
        if receipt is None:
            logger.info("Part %d is damaged", index)
            continue
        older = manifest.older_parts.get(index)
        if older and receipt.shard == older.shard:
            is_planned = not older.is_outdated
            is_intact = not verify or crc32 == older.crc32
        else:
            start, stop = manifest.bounds(index)
            is_planned = receipt.shard == shard_identity(manifest, start, layout.cover(start, stop))
            is_intact = crc32 is None or manifest.format == 1
        if not is_intact:
            logger.info("Part %d is damaged", index)
        elif is_planned:
            yield CommittedPart(index, receipt, crc32)
