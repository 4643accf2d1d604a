"""`export=DIR` of the `gsparse` command."""

import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from gsparse.core.errors import CompileError, InputError
from gsparse.evaluation.exits import complain
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.export.contents import program_files
from gsparse.export.folder import fill, vacant_folder
from gsparse.refine.plan import candidate_of
from gsparse.runtime.compiler import query_compiler
from gsparse.runtime.nvcc import find_nvcc


def destination(text: str, cases: list[Case], sweep: bool) -> Path:
    """Refuses what it can before anything is tuned."""
    if len(cases) > 1 or sweep:
        raise InputError("export writes one program: give one precision and one strategy, and no -m")
    if cases[0].operation.clock == "wall":
        cause = "its launches and allocations follow from counts that Python reads"
        raise InputError(f"{cases[0].operator} cannot be exported: {cause}")
    return vacant_folder(text)


def export(measurer: Measurer, case: Case, folder: Path) -> str:
    """Writes the program of a case that was verified, and returns the command that builds and runs it."""
    plan, matrix, device = measurer.winner(case)
    if (refined := candidate_of(plan)).rewrites:
        complain("the export has the plan's own kernels, since a language model's serve only one kind of call")
    fill(folder, program_files(refined.plan, matrix, case.make_problem(), device, case.matrix.name, folder.name))
    return shlex.join(["make", "-C", str(folder), *compiler_setting(), "run"])


def compiler_setting() -> list[str]:
    """Where make would find no nvcc, or another than gsparse's, such as an old one of the system beside pip's."""
    setting = []
    with suppress(CompileError):  # either one may be missing
        setting = [f"NVCC={shlex.quote(find_nvcc()).replace('$', '$$')}"]
        if query_compiler(shutil.which("nvcc") or "nvcc", "--version") == query_compiler(find_nvcc(), "--version"):
            return []
    return setting
