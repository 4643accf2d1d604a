"""Compiles a kernel's source to a cubin. This needs no GPU."""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility

from gsparse.core.errors import CompileError
from gsparse.runtime.compiler import INCLUDE, Toolchain, build, query_compiler

OLDEST_NVCC = (12, 0)  # The kernels are C++20, which came with this version.
OLDEST_ARCH = 70  # CUDA 12 knows older GPUs too, which lack instructions of device.cuh.
# nvcc parses <cmath> for every kernel. Its special functions, which a GPU lacks anyway, take a third of the fixed cost.
_SKIP_SPECIAL_FUNCTIONS = "-D_GLIBCXX_BITS_SPECFUN_H"
_HOW_TO_GET_ONE = "run `pip install 'gsparse[nvcc]'`, or set CUDA_HOME to a CUDA toolkit"


class Cubin(NamedTuple):
    path: Path
    source_path: Path
    registers: int  # per thread
    spill_bytes: int  # the size of the stores that move a thread's registers to local memory


def compile_cubin(source: str, arch: int) -> Cubin:
    """The cached cubin of `source` for sm_`arch`. Threads and processes may call it at once."""
    entry = build(source, toolchain(arch))
    report = entry.log.read_text(encoding="utf-8")
    registers = re.search(r"entry function 'entry'.*?Used (\d+) registers", report, re.DOTALL)
    if not registers:
        raise CompileError(f'{entry.source} defines no `extern "C" __global__` function named entry')
    spills = re.findall(r"(\d+) bytes spill stores", report)
    return Cubin(entry.binary, entry.source, int(registers[1]), sum(map(int, spills)))


def supported_archs() -> list[int]:
    """The GPUs that this nvcc compiles the kernels for, in rising order: 90 stands for sm_90."""
    listed = map(int, re.findall(r"sm_(\d+)", query_compiler(find_nvcc(), "--list-gpu-code")))
    return sorted({arch for arch in listed if arch >= OLDEST_ARCH})


def nvcc_version() -> str:
    """Returns a version such as "13.0.88", or raises a CompileError if this nvcc is too old for the kernels."""
    nvcc, oldest = find_nvcc(), ".".join(map(str, OLDEST_NVCC))
    advice = f"gsparse needs nvcc {oldest} or later: {_HOW_TO_GET_ONE}"
    found = re.search(r", V((\d+)\.(\d+)[\d.]*)", query_compiler(nvcc, "--version"))
    if not found:
        raise CompileError(f"`{nvcc} --version` names no version of nvcc, and {advice}")
    if (int(found[2]), int(found[3])) < OLDEST_NVCC:
        raise CompileError(f"{nvcc} is version {found[1]}, but {advice}")
    return found[1]


@cache
def find_nvcc() -> str:
    nvcc = find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")  # the first never looks on PATH
    if not nvcc:
        raise CompileError(f"nvcc was not found: {_HOW_TO_GET_ONE}")
    return nvcc


def arch_target(arch: int) -> str:
    return "90a" if arch == 90 else str(arch)  # only sm_90a has warpgroup products


def toolchain(arch: int) -> Toolchain:
    """Checks the compiler first, because its own complaints would not say which one to install."""
    version, archs = nvcc_version(), supported_archs()
    if arch < OLDEST_ARCH:
        raise CompileError(f"gsparse needs a GPU of sm_{OLDEST_ARCH} or later, not sm_{arch}")
    if arch not in archs:
        advice = "an older" if archs and arch < archs[0] else "a later"
        raise CompileError(f"nvcc {version} cannot compile for sm_{arch}: set CUDA_HOME to {advice} CUDA toolkit")
    gencode = f"-gencode=arch=compute_{arch_target(arch)},code=sm_{arch_target(arch)}"
    flags = ("-cubin", "-std=c++20", gencode, "-Xptxas=-v", _SKIP_SPECIAL_FUNCTIONS)
    return Toolchain(find_nvcc(), flags, (INCLUDE / "cuda", INCLUDE / "common"), ".cubin", "cu")
