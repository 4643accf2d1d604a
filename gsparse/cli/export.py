"""`export=DIR` of the `gsparse` command."""

import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from gsparse.core.errors import CompileError, InputError
from gsparse.core.export import Exportable
from gsparse.core.refinement import Candidate
from gsparse.evaluation.exits import complain
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.stages.measuring import Measurer
from gsparse.export.contents import program_files
from gsparse.export.folder import check_vacant, write_files
from gsparse.runtime.compiler import query_compiler
from gsparse.runtime.nvcc import find_nvcc


def check_destination(text: str, cases: list[Case], sweep: bool) -> Path:
    """Return the folder to export to, or raise InputError before anything is tuned."""
    if len(cases) > 1 or sweep:
        raise InputError("export writes one program: give one precision and one strategy, and no -m")
    if not issubclass(cases[0].operation, Exportable):
        raise InputError(f"{cases[0].operator} cannot be exported: only the product with a dense matrix or vector can")
    return check_vacant(text)


def export_case(measurer: Measurer, case: Case, folder: Path) -> str:
    """Write the program of a case that was verified, and return the command that builds and runs it."""
    plan, matrix, device = measurer.winner(case)
    if Candidate.of(plan).rewrites:
        complain("the export has the plan's own kernels, since a language model's serve only one kind of call")
    product = cast(Exportable, case.make_operation(matrix)).export(plan, device)
    write_files(folder, program_files(product, device, case.matrix.name, folder.name))
    return shlex.join(["make", "-C", str(folder), *compiler_setting(), "run"])


def compiler_setting() -> list[str]:
    """Return the argument NVCC=... if make would find no nvcc, or another version than gsparse uses."""
    setting = []
    with suppress(CompileError):  # Either compiler may be missing.
        setting = [f"NVCC={shlex.quote(find_nvcc()).replace('$', '$$')}"]
        if query_compiler(shutil.which("nvcc") or "nvcc", "--version") == query_compiler(find_nvcc(), "--version"):
            return []
    return setting
