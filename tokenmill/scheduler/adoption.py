"""Turn an earlier release's results, or a finished single file, into donors."""

from typing import NamedTuple

from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part
from tokenmill.scheduler import resume
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner


class Adopted(NamedTuple):
    parts: list[Part]  # all that the output showed, in order
    donors: list[Part]
    shards_outdated: int = 0


def plan_upgrade(earlier: Manifest, planner: Planner) -> Plan:
    raise resume.mismatch("it is from an earlier release")


def adopt(earlier: Manifest, plan: Plan, planner: Planner, owner: str) -> Adopted:
    return Adopted([], [])
