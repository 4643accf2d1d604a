"""Remembers which plan won, for each operation's key, GPU, strategy and effort."""

import json
from functools import cache
from pathlib import Path

from gsparse.core.cache import Cache, source_digest
from gsparse.core.protocol import Operation, Plan
from gsparse.tuning.planner import EFFORTS, Planner

WINNERS = Cache("winners")
PACKAGE = Path(__file__).parents[1]

_changes = 0


def changes() -> int:
    """Return how many winners this process has stored. What was derived from the table is stale once this grows."""
    return _changes


def recall(planner: Planner) -> Plan | None:
    """Return the winner of the highest effort so far, if that is at least the planner's effort."""
    for effort in reversed(EFFORTS[EFFORTS.index(planner.effort) :]):
        entry = WINNERS.get(_key(planner, effort))
        plan = planner.operation.plan_from_data(json.loads(entry)) if entry else None
        if plan and planner.unsupported(plan) is None:
            return planner.adapt(plan)
    return None


def remember(planner: Planner, effort: str, winner: Plan) -> None:
    global _changes
    WINNERS.put(_key(planner, effort), json.dumps(planner.operation.plan_to_data(winner)).encode())
    _changes += 1  # Counting earlier would let another thread cache the winner's absence under the new count.


def forget(planner: Planner) -> None:
    for effort in EFFORTS:
        WINNERS.delete(_key(planner, effort))


@cache
def version(operation: type[Operation]) -> str:
    """Return a digest of all the source that may change this operation's winners, and of no other operation's."""
    return source_digest(*operation.source_paths(), PACKAGE / "runtime" / "include", PACKAGE / "tuning")


def _key(planner: Planner, effort: str) -> tuple:
    operation = planner.operation
    case = [family.name for family in operation.families], operation.key(), planner.hardware
    return version(type(operation)), *case, planner.strategy, planner.options.deterministic, effort
