"""The files of an exported program, by name."""

import re
import unicodedata
from pathlib import Path

import jinja2
import ml_dtypes
import numpy as np

import gsparse
from gsparse.core.errors import InputError
from gsparse.core.xp import to_host
from gsparse.export.recording import Word, record
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations.plan import threshold_of
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.product import ALIGNMENT
from gsparse.ops.spmm.verification import check_of
from gsparse.runtime.checks import random_array
from gsparse.runtime.compiler import INCLUDE
from gsparse.runtime.device import Device
from gsparse.runtime.nvcc import arch_target

HEADERS = ("cuda/device.cuh", "common/types.cuh")


def program_files(
    plan: Plan, matrix: Csr, problem: Problem, device: Device, matrix_name: str, folder_name: str
) -> dict[str, bytes]:
    """The Makefile comes last. The folder's name begins the C names, so that a program can link several products."""
    if 0 in matrix.shape:
        raise InputError("a matrix without rows or without columns cannot be exported")
    with device.active():
        on_device = matrix.moved_to(device.xp)
        encoding = plan.encoder(on_device)(on_device.values)
        recording = record(plan, encoding, problem, device)
        encoded, check = to_host(encoding.data).tobytes(), _check_file(matrix.moved_to(np), problem, threshold_of(plan))
    encoded += bytes(-len(encoded) % ALIGNMENT)
    context = {
        "name": f"gsparse_{_identifier(folder_name)}",
        "matrix_name": matrix_name,
        "matrix": matrix,
        "matrix_bytes": len(encoded),
        "checksum": _checksum(encoded),
        "problem": problem,
        "plan": plan,
        "threshold": threshold_of(plan),
        "launches": recording.launches,
        "need": recording.need,
        "hardware": device.hardware,
        "target": arch_target(device.hardware.arch),
        "alignment": ALIGNMENT,
        "version": gsparse.__version__,
    }
    return {
        "matrix.bin": encoded,
        "check.bin": check,
        **{f"include/{header}": (INCLUDE / header).read_bytes() for header in HEADERS},
        **{f"kernel_{index}.cu": launch.source.encode() for index, launch in enumerate(recording.launches)},
        **{
            name: _TEMPLATES.get_template(f"{name}.j2").render(context).encode()
            for name in ("product.h", "product.cpp", "main.cu", "Makefile")
        },
    }


def _check_file(matrix: Csr, problem: Problem, threshold: float) -> bytes:
    """A random B, then for each element of C its float64 reference, then its bound.

    All on the host, since CuPy takes subnormal numbers for zeros.
    """
    precision = matrix.precision
    b = random_array((matrix.shape[1], problem.columns), precision, np, seed=4)
    with np.errstate(all="ignore"):
        check = check_of(matrix, b * (abs(precision.unpack(b).astype(np.float64)) > threshold))
        # Unlike the values that tuning draws, a matrix's own may underflow in each product, or overflow in C.
        underflow = matrix.row_lengths[:, None] * float(np.finfo(precision.accumulator).smallest_subnormal)
        in_range = abs(check.expected) + check.bound <= float(ml_dtypes.finfo(precision.dtype).max)
        bound = np.where(in_range, check.bound + underflow, np.inf)
    arrays = b, check.expected, bound
    return b"".join(array.tobytes("C" if problem.layout == "row" else "F") for array in arrays)


def _checksum(content: bytes) -> int:
    """As in product.cpp: each word times an odd number of its own, modulo 2^64."""
    words = np.frombuffer(content, "<u8")
    return int(words @ np.arange(1, 2 * len(words), 2, dtype=np.uint64))


def _identifier(text: str) -> str:
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9]+", unaccented)).lower() or "product"


def _c_string(text: object) -> str:
    """A literal that is also safe at the end of a // comment."""
    content = str(text).encode(errors="surrogateescape")
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], content).decode() + '"'


def _c_words(words: list[Word]) -> list[str]:
    """Without the zeros at the end, which C++ supplies."""
    while words and words[-1] == Word(0, False):
        words = words[:-1]
    return [f"a + {value}" if in_matrix else hex(value) if value > 9999 else str(value) for value, in_matrix in words]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"c_string": _c_string, "c_words": _c_words}
