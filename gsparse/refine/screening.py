"""Keeps a model's code to a part of C++ so small that this module and a compiler must split it into the same tokens.

Without backslashes, trigraphs, digraphs, pasting and free strings, a name or a directive has only one spelling.
No compiler has seen the text yet, so a refusal here cannot quote a file. audit.py then asks the compiler too.
"""

import functools
import re

from gsparse.refine.rejection import Rejection
from gsparse.runtime.compiler import INCLUDE

LONGEST_SOURCE = 100_000  # characters
HEADER = '#include "device.cuh"'
ONLY_THE_HEADER = 'a kernel may include only "device.cuh", once and before all other code'

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(?:define|undef|ifn?def|if|elif|else|endif|pragma[ \t]+unroll)\b")
_HARMLESS_STRING = re.compile(
    r'\bextern\s+"C"\s+(?=__global__\b)'
    r'|\b_Pragma\("unroll[\w ()<>?:*+-]*"\)'
    r'|,[ \t]*"[\w ,.:;()<>=+-]*"(?=\);)'  # the message of a static_assert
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


def screen(source: str) -> None:
    """Raises a Rejection unless the text keeps to that part of the language."""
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
        if reason := _objection_to(name):
            raise Rejection(f"`{name[:60]}` is refused: {reason}")
    if found := _SECOND_SPELLING.search(code):
        raise Rejection(
            f"`{found[0]}` is refused in `{code[found.start() :].splitlines()[0][:60]}`: a kernel has no strings, "
            "digraphs or # operators, and no directives but #define, #undef, conditionals and #pragma unroll"
        )


def _objection_to(name: str) -> str | None:
    if _RESERVED.match(name) and not _KNOWN_RESERVED.fullmatch(name):
        return "of the compiler's reserved names, only CUDA's qualifiers and common intrinsics are allowed"
    if name in _private_macros():
        return "it is private to device.cuh"
    return _REFUSED_NAMES.get(name)


@functools.cache
def _private_macros() -> set[str]:
    """Some of them put their arguments into assembly."""
    headers = (path.read_text(encoding="utf-8") for path in INCLUDE.glob("*/*.cuh"))
    return {name for text in headers for name in re.findall(r"#define ([A-Za-z]\w*)", text)} - _PUBLIC_MACROS
