"""The generate, compile and describe stages, which do on idle cores what would otherwise keep a GPU waiting."""

import json
import random
from contextlib import suppress
from functools import cache
from pathlib import Path

from gsparse.core.errors import CompileError, InputError, PlanError
from gsparse.core.precision import FP32, precision_named
from gsparse.evaluation.experiments.cases import Batch, Case
from gsparse.evaluation.machine import Machine
from gsparse.evaluation.stages.measuring import operation_of, options_of
from gsparse.evaluation.stages.patterns import read_pattern
from gsparse.evaluation.store.storage import digest, write_json, write_text
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.runtime.devices import open_device
from gsparse.runtime.nvcc import compile_cubin
from gsparse.tuning.search import expected_sources


def generate(batch: Batch) -> None:
    """Renders the kernels that the batch's cases are expected to try. The manifest lists their files."""
    manifest = Path(batch.manifest)
    matrix_in = cache(lambda precision: read_pattern(Path(batch.pattern), precision_named(precision)))
    sources = {}
    for case in batch.cases:
        with suppress(InputError, PlanError):  # the run stage meets these again, and records them
            for source in sources_of(case, matrix_in(case.precision), batch.machine):
                sources[f"{digest(source)}.cu"] = source
    for name, source in sources.items():
        if not manifest.with_name(name).exists():
            write_text(manifest.with_name(name), source)
    write_json(manifest, list(sources))


def sources_of(case: Case, matrix: Csr, machine: Machine) -> list[str]:
    if case.is_baseline or case.leader:  # a follower's strategy is not known yet
        return []
    return expected_sources(operation_of(case, case.rounded(matrix)), machine.hardware, options_of(case))


def compile_kernels(batch: Batch, report: Path) -> None:
    """Fills the cache with the batch's kernels, and reports what nvcc says of them."""
    manifest = Path(batch.manifest)
    names = json.loads(manifest.read_bytes())
    random.Random(manifest.name).shuffle(names)  # batches share kernels, and would else all wait for the same one
    write_json(report, {name: compile_kernel(manifest.with_name(name), batch.machine) for name in names})


def compile_kernel(path: Path, machine: Machine) -> dict[str, object]:
    source = path.read_text(encoding="utf-8")
    try:
        cubin = compile_cubin(source, machine.hardware.arch)
        if machine.emulated:
            open_device(machine.device).build(source)
    except CompileError as error:  # the run stage meets it again, and records it
        print(error)
        return {"failure": str(error)}
    return {"registers": cubin.registers, "spill_bytes": cubin.spill_bytes}


def describe(name: str, pattern: Path, output: Path) -> None:
    """Stores what the cost model needs to know of a matrix, under its name."""
    summaries = {}
    with suppress(InputError):  # a matrix that could not be read has no timed plans either
        summaries[name] = Spmm(read_pattern(pattern, FP32), Problem(1)).features()
    write_json(output, summaries)
