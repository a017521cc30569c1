"""Make a whole plan the one that the output shows.

Parts are known by their receipts, so after a stop at any step a rerun finds them all and publishes
again. The dead parts go before a new one comes, and so a reader never sees both.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.store import OVERWRITE, UPDATE, Store, part_name
from tokenmill.scheduler.changes import history

T = TypeVar("T")


class _Move(NamedTuple):
    source: Location
    target: Location

    def do(self) -> None:
        self.source.move(self.target)


def record_parts(manifest: Manifest, parts: Sequence[Part]) -> None:
    manifest.kept = parts[0].receipt.kept
    manifest.parts = {}
    for part in parts:
        manifest.parts.setdefault(part.receipt.unit, []).append(part.receipt.content_hash)


def publish_folder(
    store: Store, manifest: Manifest, parts: Sequence[Part], summary: dict[str, Any], owner: str
) -> None:
    """Where there is no lock, a later driver may overtake this one at any step."""
    main = store.main
    live = {part.location for part in parts}
    dead = [location for location in main.part_locations() if location not in live]
    moves = _moves(main, manifest, parts)
    if dead or moves or store.kind:
        main.mark_unfinished()
    _replace_manifest(store, manifest)
    _while_owner(main, owner, Location.delete, dead)
    aside, moves = _out_of_the_way(main, moves)
    _while_owner(main, owner, _Move.do, aside)
    _while_owner(main, owner, _Move.do, moves)
    main.check_owner(owner)
    history.publish_lists(main, manifest.revision)
    _remove_pending(main, manifest)
    main.remove_scratch()
    main.mark_finished(summary)


def publish_file(store: Store, manifest: Manifest, summary: dict[str, Any]) -> None:
    """The single file is in place already. Its parts go last, when nothing can need them."""
    main = store.main
    if store.kind:
        main.mark_unfinished()
    _replace_manifest(store, manifest)
    store.move_file_record_up()
    history.publish_lists(main, manifest.revision)
    main.mark_finished(summary)
    main.remove_other_remainders()
    main.delete_all(main.part_locations())
    _remove_pending(main, manifest)
    main.remove_scratch()


def _replace_manifest(store: Store, manifest: Manifest) -> None:
    if store.kind == OVERWRITE:
        history.delete_lists(store)
    store.main.write_manifest(manifest)


def _moves(main: Store, manifest: Manifest, parts: Sequence[Part]) -> list[_Move]:
    """Parts are numbered right through, except on an object store, where a move is a copy."""
    unit_indices = {unit.id: index for index, unit in enumerate(manifest.units)}
    moves = []
    for place, part in enumerate(parts):
        name = part_name(0, place)
        if not main.folder.is_local:
            name = part_name(unit_indices[part.receipt.unit], part.receipt.number)
        if part.location != main.folder / name:
            moves.append(_Move(part.location, main.folder / name))
    return moves


def _out_of_the_way(main: Store, moves: Sequence[_Move]) -> tuple[list[_Move], list[_Move]]:
    """Moves that put aside each part that has another's name, and the moves that are then left."""
    targets = {move.target for move in moves}
    pending = main.pending(UPDATE)
    label = secrets.token_hex(16)
    aside = []
    left = []
    for number, move in enumerate(moves):
        source = move.source
        if source in targets:
            source = pending.new_part(0, label, number)
            aside.append(_Move(move.source, source))
        left.append(_Move(source, move.target))
    return aside, left


def _while_owner(main: Store, owner: str, action: Callable[[T], None], items: Sequence[T]) -> None:
    def checked(item: T) -> None:
        main.check_owner(owner)
        action(item)

    list(main.map(checked, items))


def _remove_pending(main: Store, manifest: Manifest) -> None:
    """A stopped overwrite by another job stays, for its own command to resume."""
    main.pending(UPDATE).home.delete()
    overwrite = main.pending(OVERWRITE)
    planned = overwrite.manifest_if_readable()
    if planned is None or planned.generation <= manifest.generation:
        overwrite.home.delete()
