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
    """A compiled kernel, and the resources that ptxas reported for it."""

    path: Path
    source_path: Path
    registers: int  # Each thread uses this many.
    spill_bytes: int  # Each thread stores this many bytes of registers to local memory.


def compile_cubin(source: str, arch: int) -> Cubin:
    """Return the cached cubin of `source` for sm_`arch`. Several threads and processes may call this at once."""
    built = build(source, toolchain(arch))
    report = built.log.read_text(encoding="utf-8")
    registers = re.search(r"entry function 'entry'.*?Used (\d+) registers", report, re.DOTALL)
    if not registers:
        raise CompileError(f'{built.source} defines no `extern "C" __global__` function named entry')
    spills = re.findall(r"(\d+) bytes spill stores", report)
    return Cubin(built.binary, built.source, int(registers[1]), sum(map(int, spills)))


def supported_archs() -> list[int]:
    """Return the architectures that this nvcc can compile the kernels for, in rising order: 90 stands for sm_90."""
    listed = map(int, re.findall(r"sm_(\d+)", query_compiler(find_nvcc(), "--list-gpu-code")))
    return sorted({arch for arch in listed if arch >= OLDEST_ARCH})


def nvcc_version() -> str:
    """Return a version such as "13.0.88", or raise CompileError if this nvcc is too old for the kernels."""
    nvcc, oldest = find_nvcc(), ".".join(map(str, OLDEST_NVCC))
    advice = f"gsparse needs nvcc {oldest} or later: {_HOW_TO_GET_ONE}"
    found = re.search(r", V((\d+)\.(\d+)[\d.]*)", query_compiler(nvcc, "--version"))
    if not found:
        raise CompileError(f"`{nvcc} --version` names no version of nvcc, and {advice}")
    if (int(found[2]), int(found[3])) < OLDEST_NVCC:
        raise CompileError(f"{nvcc} is version {found[1]}, but {advice}")
    return found[1]


def has_sparse_wgmma() -> bool:
    """Return whether this nvcc knows the instruction wgmma.mma_async.sp."""
    return tuple(map(int, nvcc_version().split(".")[:2])) >= (12, 2)


@cache
def find_nvcc() -> str:
    """Return the path of nvcc, from a pip package, a CUDA toolkit or PATH."""
    nvcc = find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")  # cuda.pathfinder never looks on PATH.
    if not nvcc:
        raise CompileError(f"nvcc was not found: {_HOW_TO_GET_ONE}")
    return nvcc


def arch_target(arch: int) -> str:
    """Return nvcc's name for an architecture. Hopper's is 90a, because only that target has wgmma."""
    return "90a" if arch == 90 else str(arch)


def toolchain(arch: int) -> Toolchain:
    """Return how nvcc is called for sm_`arch`, or raise a CompileError that says which toolkit to install."""
    version, archs = nvcc_version(), supported_archs()
    if arch < OLDEST_ARCH:
        raise CompileError(f"gsparse needs a GPU of sm_{OLDEST_ARCH} or later, not sm_{arch}")
    if arch not in archs:
        advice = "an older" if archs and arch < archs[0] else "a later"
        raise CompileError(f"nvcc {version} cannot compile for sm_{arch}: set CUDA_HOME to {advice} CUDA toolkit")
    gencode = f"-gencode=arch=compute_{arch_target(arch)},code=sm_{arch_target(arch)}"
    flags = ("-cubin", "-std=c++20", gencode, "-Xptxas=-v", _SKIP_SPECIAL_FUNCTIONS)
    return Toolchain(find_nvcc(), flags, (INCLUDE / "cuda", INCLUDE / "common"), ".cubin", "cu")
