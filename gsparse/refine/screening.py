"""Inspects a model's code before it runs: `screen` reads the text, and `audit` then asks the compiler.

The screen keeps the code to a part of C++ so small that it and a compiler must split it into the same tokens. Without
backslashes, trigraphs, digraphs, pasting and free strings, a name or a directive has only one spelling. No compiler
has seen the text by then, so a refusal cannot quote a file.

The audit finds which files the code reads, and what it becomes. Nothing is loaded or run in this module.
"""

import functools
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from gsparse.core.errors import CompileError
from gsparse.core.files import scratch_folder
from gsparse.core.refinement import Rejection
from gsparse.runtime import nvcc
from gsparse.runtime.compiler import INCLUDE, Toolchain, compile_in, error_lines, run_compiler
from gsparse.runtime.device import Device
from gsparse.runtime.emulator import Emulator

LONGEST_SOURCE = 100_000  # The unit is characters.
HEADER = '#include "device.cuh"'
ONLY_THE_HEADER = 'a kernel may include only "device.cuh", once and before all other code'

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(?:define|undef|ifn?def|if|elif|else|endif|pragma[ \t]+unroll)\b")
_HARMLESS_STRING = re.compile(
    r'\bextern\s+"C"\s+(?=__global__\b)'
    r'|\b_Pragma\("unroll[\w ()<>?:*+-]*"\)'
    r'|,[ \t]*"[\w ,.:;()<>=+-]*"(?=\);)'  # This is the message of a static_assert.
)
_SECOND_SPELLING = re.compile(r"""%:|<%|<:|["'#$@`]""")
_REFUSED_NAMES = {
    "asm": "inline assembly is not allowed; use the wrappers of device.cuh",
    "extern": 'extern is allowed only in `extern "C" __global__`; shared_memory() gives the dynamic buffer',
    **dict.fromkeys(("emulator", "gnu", "import", "thread_local"), "it reaches beyond the kernel"),
}
# The other reserved names include built-ins, attributes, and the system's macros that paste or assemble.
_RESERVED = re.compile(r"_[A-Z_]")
_KNOWN_RESERVED = re.compile(
    r"__(global|device|forceinline|noinline|launch_bounds|grid_constant|restrict|align|shared|constant|CUDA_ARCH)__"
    r"|__(restrict|syncwarp|syncthreads(_or|_and|_count)?|threadfence(_block)?|activemask)"
    r"|__builtin_(bit_cast|expect|fabsf)"
    r"|__(shfl(_up|_down|_xor)?|ballot|any|all|match_any|reduce_(add|min|max|or))_sync"
    r"|__(ld(g|ca|cg|cs|lu)|st(wb|cg|cs|wt)|(popc|clz|ffs|brev)(ll)?|u?mul(64)?hi|byte_perm|funnelshift_[lr]|fmaf?_rn)"
    r"|__(float|u?int|double|longlong)_as_(float|u?int|double|longlong)"
)
_PUBLIC_MACROS = {"DEVICE", "UNROLL", "NO_UNROLL", "ballot"}

MOST_ERRORS = 8
STATE = "the kernel has a global or static variable, which could keep state between calls"
_ARITHMETIC = r"mem(cpy|set|move)|f(ma|min|max)f?|__popcountdi2"  # The emulated header makes g++ call these.
_MACHINE = re.compile(rf"_ZN8emulator\w+|{_ARITHMETIC}|__(\w+[sdh]f2|stack_chk_fail)|_GLOBAL_OFFSET_TABLE_")


def screen(source: str) -> None:
    """Raise a Rejection unless the text keeps to the allowed part of the language."""
    if len(source) > LONGEST_SOURCE:
        raise Rejection(f"the kernel has more than {LONGEST_SOURCE:,} characters")
    if found := re.search(r"[^\n\t -~]|\\|\?\?[=/'()!<>-]", source):
        raise Rejection(f"{found[0]!a} is not allowed, not even in a comment: it could hide an include")
    code = _COMMENT.sub(" ", source).lstrip()
    if code.partition("\n")[0].rstrip() != HEADER:
        raise Rejection(ONLY_THE_HEADER)
    code = code.removeprefix(HEADER)
    if re.search(r"\b(include|include_next|embed)\b[ \t]*[\"<]|#[ \t]*(include|embed|import)", code):
        raise Rejection(ONLY_THE_HEADER)
    code = _HARMLESS_STRING.sub(" ", _DIRECTIVE.sub(" ", code))
    for name in re.findall(r"[A-Za-z_]\w*", code):
        if reason := _refusal_of(name):
            raise Rejection(f"`{name[:60]}` is refused: {reason}")
    if found := _SECOND_SPELLING.search(code):
        raise Rejection(
            f"`{found[0]}` is refused in `{code[found.start() :].splitlines()[0][:60]}`: a kernel has no strings, "
            "digraphs or # operators, and no directives but #define, #undef, conditionals and #pragma unroll"
        )


def _refusal_of(name: str) -> str | None:
    if _RESERVED.match(name) and not _KNOWN_RESERVED.fullmatch(name):
        return "of the compiler's reserved names, only CUDA's qualifiers and common intrinsics are allowed"
    if name in _private_macros():
        return "it is private to device.cuh"
    return _REFUSED_NAMES.get(name)


@functools.cache
def _private_macros() -> set[str]:
    """Return the macros of the device headers that a kernel may not use. Some put their arguments into assembly."""
    headers = (path.read_text(encoding="utf-8") for path in INCLUDE.glob("*/*.cuh"))
    return {name for text in headers for name in re.findall(r"#define ([A-Za-z]\w*)", text)} - _PUBLIC_MACROS


def audit(source: str, device: Device, parameter_bytes: int) -> None:
    """Raise a Rejection if the code does not compile, reads a file, keeps state, or calls out of the kernel."""
    if isinstance(device, Emulator):
        audit_for_emulator(source, device)
    else:
        audit_for_gpu(source, device.hardware.arch, parameter_bytes)


def audit_for_gpu(source: str, arch: int, parameter_bytes: int) -> None:
    """Audit the code by its PTX. nvcc makes only a cubin, so no host code is ever built."""
    toolchain = nvcc.toolchain(arch)
    _check_files(source, toolchain)
    ptx = re.sub(r"//.*", "", _compile(source, toolchain, "-ptx").decode())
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
    """Audit the code by the sections and symbols of its shared library."""
    _check_files(source, emulator.toolchain)
    try:
        library = emulator.build(source).with_suffix(".so")
    except CompileError:
        _compile(source, emulator.toolchain, "-c")  # This raises a Rejection that lists all the errors.
        raise
    if re.search(r"\.((pre)?init|fini|[cd]tors)", _run_binutil("objdump", "-h", library)):
        raise Rejection("the code would run on the host when it is loaded, to initialise a variable")
    for line in _run_binutil("nm", "--format=sysv", library).splitlines():
        if line.count("|") == 6:
            name, _, _, _, size, _, section = map(str.strip, line.split("|"))
            if section == "*UND*" and not _MACHINE.fullmatch(name):
                raise Rejection(f"the kernel calls {name}, which lies outside it")
            if size and not section.startswith((".text", ".rodata", ".data.rel.ro")):
                raise Rejection(STATE)


def _check_files(source: str, toolchain: Toolchain) -> None:
    """Refuse code that reads other files. What the compiler prints here could quote one, so it is not passed on."""
    try:
        files = _files_read(source, toolchain)
    except Rejection:
        raise Rejection(f"the preprocessor refused the kernel: check its directives; {ONLY_THE_HEADER}") from None
    if not files <= _files_read(HEADER, toolchain):
        raise Rejection(ONLY_THE_HEADER)


@functools.lru_cache(maxsize=4)
def _files_read(source: str, toolchain: Toolchain) -> frozenset[str]:
    rule = _compile(source, toolchain, "-M").decode(errors="replace").partition(":")[2]
    names = re.split(r"(?<!\\)\s+", rule.replace("\\\n", " ").strip())
    # nvcc lists its own temporary copy of the source too.
    return frozenset(name for name in names if not re.search(r"/tmpxft_\w+-\d+_stdin$", name))


def _compile(source: str, toolchain: Toolchain, phase: str) -> bytes:
    """Return what the compiler makes when it stops at this phase, with the flags of a real build."""
    flags = (*(flag for flag in toolchain.flags if flag != "-cubin"), phase)
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        result = compile_in(folder, f"{source}\n", replace(toolchain, flags=flags), "output")
        if result.returncode == 0:
            return (folder / "output").read_bytes()
    raise Rejection("\n".join(["the kernel does not compile:", *error_lines(result.stdout)[:MOST_ERRORS]]))


def _run_binutil(tool: str, option: str, library: Path) -> str:
    result = run_compiler([tool, option, library.name], library.parent)
    if result.returncode:
        raise CompileError(f"{tool} cannot read the compiled kernel")
    return result.stdout
