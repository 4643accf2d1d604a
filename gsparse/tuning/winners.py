"""Remembers which plan won, for each pattern, precision, problem, GPU, strategy and effort."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

from gsparse.core.cache import cache_folder
from gsparse.core.files import atomic_path
from gsparse.ops.spmm import plan_as_data, plan_from_data
from gsparse.ops.spmm.family import Plan
from gsparse.tuning.planner import EFFORTS, Planner

PACKAGE = Path(__file__).parents[1]
DECISIVE = ("ops", "matrices", "runtime/include", "tuning")  # a change in these folders may change a winner


def recall(planner: Planner, effort: str) -> Plan | None:
    """The winner of the highest effort so far, if that is at least `effort`. A damaged entry names none."""
    for each in reversed(EFFORTS[EFFORTS.index(effort) :]):
        try:
            seal, _, text = _path(planner, each).read_bytes().partition(b"\n")
        except OSError:
            continue
        plan = plan_from_data(json.loads(text)) if seal == _seal(text) else None
        if plan and planner.objection(plan) is None:
            return plan
    return None


def remember(planner: Planner, effort: str, winner: Plan) -> None:
    text = json.dumps(plan_as_data(winner)).encode()
    with suppress(OSError), atomic_path(_path(planner, effort)) as draft:  # a full cache must not lose the search
        draft.write_bytes(_seal(text) + b"\n" + text)


def forget(planner: Planner) -> None:
    for effort in EFFORTS:
        with suppress(OSError):  # it may be absent, or the cache read-only
            _path(planner, effort).unlink()


def _path(planner: Planner, effort: str) -> Path:
    matrix = planner.matrix
    case = matrix.pattern_digest, matrix.precision.name + matrix.quantize, planner.problem, planner.hardware
    key = repr((version(), *case, planner.strategy, planner.deterministic, effort))
    return cache_folder("winners") / hashlib.sha256(key.encode()).hexdigest()


def _seal(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


@functools.cache
def version() -> str:
    """A digest of the kernels, the planner and its model."""
    paths = sorted(path for folder in DECISIVE for path in (PACKAGE / folder).rglob("[!.]*.*") if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if "__pycache__" not in path.parts)).hexdigest()
