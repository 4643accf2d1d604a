"""Keeps each run's transcript and its winner in the cache, and finds that winner again without the model."""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gsparse.core.cache import cache_errors, cache_folder
from gsparse.core.errors import CacheError
from gsparse.core.files import atomic_path
from gsparse.matrices.csr import Csr
from gsparse.ops.spgemm.operation import Spgemm
from gsparse.ops.spmm.family import Plan
from gsparse.ops.spmm.operation import Spmm
from gsparse.refine.plan import refined_plan
from gsparse.refine.rewriting import Candidate, Rewrite, digest_of
from gsparse.runtime.device import Hardware
from gsparse.runtime.nvcc import nvcc_version
from gsparse.tuning import winners
from gsparse.tuning.planner import EFFORTS, Planner


def scope_of(hardware: Hardware, *matrices: Csr) -> str:
    """A model's kernel may rely on anything about the patterns, the GPU, the compiler and this release."""
    patterns = [(each.pattern_digest, each.precision.name, each.quantize) for each in matrices]
    compiler = "" if hardware.emulated else nvcc_version()
    return digest_of(repr((winners.version(Spmm), winners.version(Spgemm), hardware, compiler, patterns)))


def key_of_search(planner: Planner, effort: str) -> str:
    scope, problem = scope_of(planner.hardware, planner.operation.matrix), planner.operation.problem
    return digest_of(repr((scope, problem.columns, problem.layout, problem.cold, planner.strategy, effort)))[:32]


def new_folder(key: str) -> Path:
    """For one run's transcript and kernels."""
    with cache_errors():
        (folder := cache_folder("refined") / key).mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder))


def write(path: Path, text: str) -> None:
    with cache_errors(), atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def keep(run: Path, plan_data: Any, rewrites: tuple[Rewrite, ...]) -> None:
    text = json.dumps({"run": run.name, "plan": plan_data, "rewrites": list(map(asdict, rewrites))}, default=int)
    write(run.parent / "winner", f"{digest_of(text)}\n{text}")


def newest(key_of: Callable[[str], str], effort: str, plan_from: Callable[[Any], Any]) -> Candidate | None:
    """Of the winners that started from a search of this effort, or of a higher one."""
    keys = sorted(map(key_of, EFFORTS[EFFORTS.index(effort) :]), key=_time_of_win, reverse=True)
    return next(filter(None, (_winner(key, plan_from) for key in keys)), None)


def has_winner(prefix: str = "") -> bool:
    """Whether any key begins so. This is quicker than working out a key."""
    with suppress(CacheError):
        return any(cache_folder("refined").glob(f"{prefix}*/winner"))
    return False


def recall(planner: Planner) -> Plan | None:
    if planner.options.deterministic or planner.hardware.emulated or not has_winner():
        return None
    found = newest(lambda each: key_of_search(planner, each), planner.effort, Spmm.plan_from_data)
    return (
        refined_plan(found, planner.operation.problem, scope_of(planner.hardware, planner.operation.matrix))
        if found
        else None
    )


def forget(planner: Planner) -> None:
    """Transcripts and sources stay."""
    for effort in EFFORTS:
        with suppress(CacheError, OSError):
            _entry(key_of_search(planner, effort)).unlink()


def _winner(key: str, plan_from: Callable[[Any], Any]) -> Candidate | None:
    """A damaged entry names none."""
    try:
        seal, _, text = _entry(key).read_text(encoding="utf-8").partition("\n")
    except (OSError, ValueError):
        return None
    if seal != digest_of(text):
        return None
    data = json.loads(text)
    return Candidate(plan_from(data["plan"]), tuple(map(Rewrite.from_data, data["rewrites"])))


def _entry(key: str) -> Path:
    return cache_folder("refined") / key / "winner"


def _time_of_win(key: str) -> float:
    return _entry(key).stat().st_mtime if _entry(key).exists() else 0
