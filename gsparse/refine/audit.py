"""Asks the compiler which files a model's code reads, and what it becomes. Nothing is loaded or run here."""

import functools
import re
import tempfile
from pathlib import Path

from gsparse.core.errors import CompileError
from gsparse.core.files import scratch_folder
from gsparse.refine.rejection import Rejection
from gsparse.refine.screening import HEADER, ONLY_THE_HEADER
from gsparse.runtime import nvcc
from gsparse.runtime.compiler import Toolchain, run_compiler
from gsparse.runtime.device import Device
from gsparse.runtime.emulator import Emulator

MOST_ERRORS = 8
STATE = "the kernel has a global or static variable, which could keep state between calls"
_ARITHMETIC = r"mem(cpy|set|move)|f(ma|min|max)f?|__popcountdi2"  # what g++ may call for the header's sake
_MACHINE = re.compile(rf"_ZN8emulator\w+|{_ARITHMETIC}|__(\w+[sdh]f2|stack_chk_fail)|_GLOBAL_OFFSET_TABLE_")


def audit(source: str, device: Device, parameter_bytes: int) -> None:
    """Raises a Rejection if the code does not compile, reads a file, keeps state, or calls out of the kernel."""
    if isinstance(device, Emulator):
        audit_for_emulator(source, device)
    else:
        audit_for_gpu(source, device.hardware.arch, parameter_bytes)


def audit_for_gpu(source: str, arch: int, parameter_bytes: int) -> None:
    """nvcc makes a cubin, so no host code is ever built."""
    toolchain = nvcc.toolchain(arch)
    _check_files(source, toolchain)
    ptx = re.sub(r"//.*", "", _compiled(source, toolchain, "-ptx").decode())
    if re.search(r"(?<![\w.:])\.global\b", ptx):
        raise Rejection(f"{STATE}; a table may be __constant__")
    if called := re.search(r"\.extern\s+\.func\s*(?:\([^)]*\))?\s*(\w+)", ptx):
        raise Rejection(f"the kernel calls {called[1]}, which lies outside it")
    if re.search(r"%(clock|globaltimer|gridid|pm\d|envreg|current_graph_exec)", ptx):
        raise Rejection("the kernel reads a clock or a count of launches, so its calls could differ")
    # The driver reads as many bytes of the host's memory as the kernel declares.
    declared = re.search(r"\.entry entry\(\s*\.param \.align \d+ \.b8 \w+\[(\d+)\]\s*\)", ptx)
    if not declared:
        raise Rejection('the kernel must be `extern "C" __global__ void entry(const Params p)`')
    if int(declared[1]) != parameter_bytes:
        raise Rejection(f"Params must keep its {parameter_bytes} bytes, but has {declared[1]}")


def audit_for_emulator(source: str, emulator: Emulator) -> None:
    _check_files(source, emulator.toolchain)
    try:
        library = emulator.build(source).with_suffix(".so")
    except CompileError:
        _compiled(source, emulator.toolchain, "-c")  # for all of its errors
        raise
    if re.search(r"\.((pre)?init|fini|[cd]tors)", _listing("objdump", "-h", library)):
        raise Rejection("the code would run on the host when it is loaded, to initialise a variable")
    for line in _listing("nm", "--format=sysv", library).splitlines():
        if line.count("|") == 6:
            name, _, _, _, size, _, section = map(str.strip, line.split("|"))
            if section == "*UND*" and not _MACHINE.fullmatch(name):
                raise Rejection(f"the kernel calls {name}, which lies outside it")
            if size and not section.startswith((".text", ".rodata", ".data.rel.ro")):
                raise Rejection(STATE)


def _check_files(source: str, toolchain: Toolchain) -> None:
    """Until this has passed, what the compiler prints could quote any file, so none of that is passed on."""
    try:
        files = _files_read(source, toolchain)
    except Rejection:
        raise Rejection(f"the preprocessor refused the kernel: check its directives; {ONLY_THE_HEADER}") from None
    if not files <= _files_read(HEADER, toolchain):
        raise Rejection(ONLY_THE_HEADER)


@functools.lru_cache(maxsize=4)
def _files_read(source: str, toolchain: Toolchain) -> frozenset[str]:
    rule = _compiled(source, toolchain, "-M").decode(errors="replace").partition(":")[2]
    names = re.split(r"(?<!\\)\s+", rule.replace("\\\n", " ").strip())
    return frozenset(name for name in names if not re.search(r"/tmpxft_\w+-\d+_stdin$", name))  # nvcc's copy of it


def _compiled(source: str, toolchain: Toolchain, phase: str) -> bytes:
    """What the compiler makes when it stops at this phase, with the flags of a real build."""
    flags = [flag for flag in toolchain.flags if flag != "-cubin"]
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        command = [toolchain.compiler, *flags, phase, "-x", toolchain.language, "-", "-o", "output"]
        result = run_compiler(command, folder, f'#line 1 "kernel.cu"\n{source}\n', CPATH=str(toolchain.include[0]))
        if result.returncode == 0:
            return (folder / "output").read_bytes()
    errors = [line for line in result.stdout.splitlines() if re.search(r"\b(error|fatal)( #\S+)? *:", line)]
    raise Rejection("\n".join(["the kernel does not compile:", *errors[:MOST_ERRORS]]))


def _listing(tool: str, option: str, library: Path) -> str:
    result = run_compiler([tool, option, library.name], library.parent)
    if result.returncode:
        raise CompileError(f"{tool} cannot read the compiled kernel")
    return result.stdout
