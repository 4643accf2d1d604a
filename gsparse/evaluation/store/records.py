"""The outcome of one measurement, and the files in which jobs pass outcomes on. It loads quickly, without pandas."""

import gzip
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gsparse.core.files import write_atomically

FORMAT = 1
EXPERIMENT_NAME = r"\w[\w-]*"  # An experiment's name is also part of file names.
EMULATOR = "emulator"  # The gpu column holds this if there was no GPU.
NOTHING_TIMED = "Nothing was timed: the CPU emulator only checks results."

# These are values of the contender column. A forced strategy appears under its own name.
TUNED = "gsparse"  # This is the plan that `auto` returns.
SERIAL = "gsparse_serial"  # This is the same plan without dependent launch.
UNTIMED, FULL, SAMPLED = "gsparse_none", "gsparse_full", "gsparse_sample"  # These are `auto` at other efforts.
CUSTOM = "custom"  # This is a plan that a user wrote.
COLD_COMPILE = "cold_compile"  # This times gsparse.compile while gsparse's cache is empty.
FIRST_COMPILE = "first_compile"  # This times it while CuPy's cache is empty too, as on a new machine.
PREPARATIONS = (COLD_COMPILE, FIRST_COMPILE)

DEFAULT_OPERATOR = "spmm"
REPEATED = "_repeated"  # This suffix marks a contender that multiplies new values in known patterns.
REUSE = "cusparse_reuse"  # This is cuSPARSE's interface for new values in known patterns.
ACTIVATIONS = "activations"  # This pattern stands for dense weights, with the zeros in B.

SURVEY = "survey"  # The cost model is trained on this experiment.

# Two rows that agree in these fields measure the same thing, and the newer one replaces the older.
KEY = (
    "experiment",
    "gpu",
    "operator",
    "matrix",
    "pattern",
    "sparsity",
    "precision",
    "layout",
    "cold",
    "columns",
    "contender",
    "b_precision",
)
# A file of this format may lack these columns.
LATER_COLUMNS = ("b_precision", "quantisation_error", "products", "entries")


@dataclass(frozen=True, kw_only=True)
class Record:
    """A row of measurements.csv. The fields are its columns, in order, and None is an empty cell."""

    experiment: str
    matrix: str
    group: str = ""
    rows: int | None = None
    cols: int | None = None
    nnz: int | None = None
    pattern: str = ""
    sparsity: float | None = None
    operator: str = DEFAULT_OPERATOR
    columns: int  # This is 0 if B is sparse.
    precision: str
    contender: str
    strategy: str = ""
    time_us: float | None = None
    verified: bool = False
    plan: str = ""
    held_out: bool = False  # The cost model was trained without the matrix's group.
    layout: str = "row"
    cold: bool = False
    dependent_launch: bool = False
    error: float | None = None  # This is the largest error, as a share of its bound.
    bytes: int | None = None
    registers: int | None = None
    prepare_s: float | None = None
    again_s: float | None = None  # This is the time of a second compile of the same matrix.
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    failure: str = ""
    gpu: str
    bandwidth_tb_s: float | None = None
    driver: str = ""
    compiler: str = ""
    commit: str = ""
    format: int = FORMAT
    b_precision: str = ""  # This is the precision of B and C, if A is quantised.
    quantisation_error: float | None = None  # This is relative to the weights, in the Frobenius norm.
    products: int | None = None  # This counts the multiplications in a product of two sparse matrices.
    entries: int | None = None  # This counts the entries of that product.

    @property
    def id(self) -> str:
        return row_id(vars(self))


def row_id(row: Mapping[str, Any]) -> str:
    """Return the hash of a measurement's key, by which its candidates refer to it."""
    return digest([row[name] for name in KEY if name not in LATER_COLUMNS or row[name]])[:12]


@dataclass(frozen=True)
class Candidate:
    """One plan that a search tried, or one algorithm of a baseline."""

    plan: str
    time_us: float | None
    failure: str = ""
    brief: bool = False  # The candidate was so slow that it was timed with fewer calls.
    data: str = ""  # This is the plan as JSON. It is empty for a baseline.


@dataclass(frozen=True)
class Outcome:
    """A measurement with its details, as one job of the workflow passes it to the next."""

    record: Record
    candidates: list[Candidate] = field(default_factory=list)
    source_path: str = ""  # This is the kernel's source file on this machine.
    hardware: dict[str, Any] = field(default_factory=dict)  # This describes the GPU that timed the candidates.


def read_outcomes(path: Path) -> list[Outcome]:
    # msgspec's own parser refuses the Infinity and NaN that a wrong kernel's error may be.
    return msgspec.convert(json.loads(path.read_bytes()), list[Outcome], strict=False)


def as_json(content: object) -> str:
    return json.dumps(content, default=asdict, sort_keys=True)


def digest(content: object) -> str:
    """Return a hash of anything made of JSON's types and dataclasses. Stored row ids depend on it never changing."""
    return hashlib.sha256(as_json(content).encode()).hexdigest()[:16]


def write_text(path: Path, text: str) -> None:
    """Write a file atomically. A .gz file is compressed without a date, so the same text gives the same bytes."""
    content = text.encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def write_json(path: Path, content: object) -> None:
    write_text(path, as_json(content))
