"""Where a model's kernels are stored: winners and transcripts in the cache, and the code in a saved operator.

The module itself serves as the tuner's table of refined plans, with `recall` and `forget`.
"""

import json
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, cast

import msgspec

from gsparse.core.cache import Cache, cache_errors, cache_folder, digest
from gsparse.core.errors import InputError
from gsparse.core.files import write_atomically
from gsparse.core.protocol import Plan
from gsparse.core.refinement import Candidate, Refinable, Rejection, Rewrite
from gsparse.refine.screening import audit, screen
from gsparse.runtime.device import Device, Hardware
from gsparse.runtime.nvcc import nvcc_version
from gsparse.tuning.planner import EFFORTS, Planner
from gsparse.tuning.winners import version

WINNERS = "refined-winners"


class _Winner(msgspec.Struct):
    plan: Any  # This is the plan's saved form.
    rewrites: tuple[Rewrite, ...]


class _SavedCode(msgspec.Struct):
    scope: str
    problem: Any
    rewrites: tuple[Rewrite, ...]


def scope_of(operation: Refinable, hardware: Hardware) -> str:
    """Return a digest of all that a model's kernel may rely on: the patterns, the GPU, the compiler and the release."""
    compiler = "" if hardware.emulated else nvcc_version()
    return digest(repr((version(type(operation)), hardware, compiler, operation.pattern_key())))


def keep(planner: Planner, winner: Candidate) -> None:
    """Store a winner in the place of any earlier one of the same search."""
    entry = _Winner(planner.operation.plan_to_data(winner.plan), winner.rewrites)
    _table(planner).put((_key(planner), planner.effort), encode_json(entry))


def recall_candidate(planner: Planner) -> Candidate | None:
    """Return the newest winner that started from a search of the planner's effort, or of a higher one."""
    if planner.options.deterministic or planner.hardware.emulated or planner.effort not in EFFORTS:
        return None
    if (table := _table(planner)).is_empty():
        return None
    search = _key(planner)
    keys = [(search, effort) for effort in EFFORTS[EFFORTS.index(planner.effort) :]]
    for entry in filter(None, map(table.get, sorted(keys, key=table.written_at, reverse=True))):
        winner = msgspec.json.decode(entry, type=_Winner)
        if plan := planner.operation.plan_from_data(winner.plan):
            return Candidate(plan, winner.rewrites)
    return None


def recall(planner: Planner) -> Plan | None:
    """Return the newest winner as a plan, if the operation's plans can carry rewrites."""
    if not (winner := recall_candidate(planner)):
        return None
    operation = cast(Refinable, planner.operation)
    return operation.wrap(winner, scope_of(operation, planner.hardware))


def forget(planner: Planner) -> None:
    """Delete the winners of a search. Their transcripts and sources stay."""
    if not (table := _table(planner)).is_empty():
        search = _key(planner)
        for effort in EFFORTS:
            table.delete((search, effort))


def _table(planner: Planner) -> Cache:
    """Return the winners for operands of these sizes. Mostly there are none, and no pattern has to be hashed."""
    operation = planner.operation
    return Cache(f"{WINNERS}/{digest(version(type(operation)), *map(str, operation.sizes))}")


def _key(planner: Planner) -> str:
    operation = cast(Refinable, planner.operation)
    return digest(repr((scope_of(operation, planner.hardware), operation.refined_problem(), planner.strategy)))


def make_run_folder(planner: Planner) -> Path:
    """Create and return a folder for one run's transcript and kernels."""
    with cache_errors():
        parent = cache_folder(f"refined/{_key(planner)}")
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))


def write_run_file(path: Path, text: str) -> None:
    with cache_errors():
        write_atomically(path, text.encode())


def encode_json(value: Any) -> bytes:
    """Encode dataclasses and structs, which may hold NumPy's scalars."""
    return msgspec.json.encode(value, enc_hook=lambda scalar: scalar.item())


def code_metadata(plan: Any) -> dict[str, str]:
    """Return what a saved operator's metadata holds of a plan's rewrites."""
    if not Candidate.of(plan).rewrites:
        return {}
    return {"code": encode_json(_SavedCode(plan.scope, plan.problem, plan.rewrites)).decode()}


def restore_code(plan: Any, code: str | None, trusted: bool | None, operation: Refinable, device: Device) -> Any:
    """Return a saved plan, with its saved kernels if they are trusted and were judged for just this case.

    Trusted kernels are screened and audited again. Their results are not verified again.
    """
    if trusted is not None and not isinstance(trusted, bool):
        raise InputError(f"trust_code must be True or False, not {trusted!r}")
    if code is None or trusted is False:
        return plan
    if trusted is None:
        raise InputError(
            "the file carries a kernel that a language model wrote; "
            "pass trust_code=True to run it, or trust_code=False to load the matrix without it"
        )
    scope = scope_of(operation, device.hardware)
    try:
        fields = json.loads(code)
        if plan is None or fields["scope"] != scope or device.hardware.emulated:  # Releases differ in the other fields.
            warnings.warn("the saved kernel was judged on another device or release, so it is not used", stacklevel=3)
            return plan
        saved = msgspec.convert(fields, _SavedCode)
        problem: Any = msgspec.convert(saved.problem, operation.Problem)
    except (KeyError, RecursionError, TypeError, ValueError):
        raise InputError("the file's kernel is damaged; trust_code=False loads the matrix without it") from None
    try:
        for rewrite in saved.rewrites:
            screen(rewrite.source)
            audit(rewrite.source, device, rewrite.parameter_bytes)
    except Rejection as error:
        raise InputError(f"the file's kernel is refused: {' '.join(str(error).splitlines())}") from None
    return operation.with_problem(problem).wrap(Candidate(plan, saved.rewrites), scope)
