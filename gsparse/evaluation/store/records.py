"""What one measurement leaves behind: a row of measurements.csv, and rows of candidates.csv.gz."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gsparse.evaluation.store.storage import digest, write_json

FORMAT = 1
EXPERIMENT_NAME = r"\w[\w-]*"  # it names files too
EMULATOR = "emulator"  # what stands in the gpu column when there was none
NOTHING_TIMED = "Nothing was timed: the CPU emulator only checks results."

TUNED = "gsparse"  # the contender that `auto` returns; a forced strategy competes under its own name
SERIAL = "gsparse_serial"  # the same plan without dependent launch
UNTIMED, FULL, SAMPLED = "gsparse_none", "gsparse_full", "gsparse_sample"  # `auto` at its other efforts
CUSTOM = "custom"  # a plan that a user wrote
COLD_COMPILE = "cold_compile"  # gsparse.compile, while gsparse's cache is empty
FIRST_COMPILE = "first_compile"  # and CuPy's too, as on a new machine
PREPARATIONS = (COLD_COMPILE, FIRST_COMPILE)

SPMV, SPMM, SPGEMM = OPERATORS = ("spmv", "spmm", "spgemm")
REPEATED = "_repeated"  # ends the name of a contender of ours that multiplies new values in known patterns
REUSE = "cusparse_reuse"  # cuSPARSE's way to do that
ACTIVATIONS = "activations"  # the pattern of full weights, where the zeros are in B

SURVEY = "survey"  # the experiment from which the cost model learns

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
LATER_COLUMNS = ("b_precision", "quantisation_error", "products", "entries")  # older files of this format lack them


@dataclass(frozen=True, kw_only=True)
class Record:
    """The fields are the columns of measurements.csv, in order. None is an empty cell."""

    experiment: str
    matrix: str
    group: str = ""
    rows: int | None = None
    cols: int | None = None
    nnz: int | None = None
    pattern: str = ""
    sparsity: float | None = None
    operator: str = SPMM
    columns: int  # 0 if B is sparse
    precision: str
    contender: str
    strategy: str = ""
    time_us: float | None = None
    verified: bool = False
    plan: str = ""
    held_out: bool = False  # planned by a cost model that was trained without the matrix's group
    layout: str = "row"
    cold: bool = False
    dependent_launch: bool = False
    error: float | None = None  # the largest error, as a share of its bound
    bytes: int | None = None
    registers: int | None = None
    prepare_s: float | None = None
    again_s: float | None = None  # a second compile of the same matrix
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    failure: str = ""
    gpu: str
    bandwidth_tb_s: float | None = None
    driver: str = ""
    compiler: str = ""
    commit: str = ""
    format: int = FORMAT
    b_precision: str = ""  # of B and C, if A is quantised
    quantisation_error: float | None = None  # as a share of the weights, in the Frobenius norm
    products: int | None = None  # of two sparse matrices
    entries: int | None = None  # of their result

    @property
    def id(self) -> str:
        return id_of(vars(self))


def id_of(row: Mapping[str, Any]) -> str:
    """Stands for the key, and joins the two files."""
    return digest([row[name] for name in KEY if name not in LATER_COLUMNS or row[name]])[:12]


@dataclass(frozen=True)
class Candidate:
    """One plan that a search tried, or one algorithm of a baseline."""

    plan: str
    time_us: float | None
    failure: str = ""
    brief: bool = False  # so slow that it was timed with fewer calls
    data: str = ""  # a plan of ours as JSON, for `kernels.plan_from_data`


@dataclass(frozen=True)
class Outcome:
    record: Record
    candidates: list[Candidate] = field(default_factory=list)
    source_path: str = ""  # where the kernel's text lies on this machine
    hardware: dict[str, Any] = field(default_factory=dict)  # of the GPU that timed the candidates


def write_outcomes(path: Path, outcomes: Iterable[Outcome]) -> None:
    write_json(path, [asdict(outcome) for outcome in outcomes])


def read_outcomes(path: Path) -> list[Outcome]:
    return [outcome_from(fields) for fields in json.loads(path.read_bytes())]


def outcome_from(fields: dict[str, Any]) -> Outcome:
    candidates = [Candidate(**tried) for tried in fields["candidates"]]
    return Outcome(**{**fields, "record": Record(**fields["record"]), "candidates": candidates})
