"""A case is one row to be measured: a matrix, a problem and a contender. A batch holds the cases of one matrix."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from gsparse.core.errors import InputError
from gsparse.core.precision import precision_named
from gsparse.evaluation.machine import Machine
from gsparse.evaluation.store.records import (
    ACTIVATIONS,
    CUSTOM,
    OPERATORS,
    PREPARATIONS,
    REUSE,
    SERIAL,
    SPGEMM,
    SPMM,
    SPMV,
    TUNED,
    Record,
)
from gsparse.matrices.csr import Csr
from gsparse.matrices.limits import FRACTIONS, Between
from gsparse.matrices.pruning import effective_sparsity
from gsparse.matrices.quantisation import check_density, parse_quantisation, quantise
from gsparse.matrices.sources import Source
from gsparse.ops.spmm.baselines import BASELINES, QUANTISED_BASELINES
from gsparse.ops.spmm.boxes.notation import plan_from
from gsparse.ops.spmm.family import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.tuning.model import Model
from gsparse.tuning.planner import SAMPLE

WIDTHS = Between(1, 2**31 - 1)
OWN_WIDTHS = {SPMV: 1, SPGEMM: 0}
RIVALS = (*BASELINES, REUSE)


@dataclass(frozen=True)
class Weights:
    """Seeded pruned weights. They are made on the device that multiplies by them, and never stored."""

    rows: int
    cols: int
    pattern: str
    sparsity: float

    @classmethod
    def of(cls, shape: str, pattern: str, sparsity: float) -> "Weights":
        share = (
            FRACTIONS.checked("sparsity", sparsity) if pattern == ACTIVATIONS else effective_sparsity(pattern, sparsity)
        )
        return cls(*parse_shape(shape), pattern, round(share, 5))

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.cols}"


def width_of(operator: str, given: int) -> int:
    """Return the number of columns of the dense B. Only SpMM lets a user choose it."""
    if operator not in OPERATORS:
        raise InputError(f"unknown operator {operator!r}; choose from {', '.join(OPERATORS)}")
    return OWN_WIDTHS.get(operator, given)


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,9})x([1-9][0-9]{0,9})", text)):
        raise InputError(f"a shape is ROWSxCOLS, such as 4096x14336, not {text!r}")
    return int(match[1]), int(match[2])


@dataclass(frozen=True)
class Search:
    """The options of one search for a plan."""

    strategy: str = "auto"
    effort: str = "default"
    deterministic: bool = False
    plan: str = ""  # A plan that a user wrote, as JSON, takes the place of the strategy.
    model: str = ""  # The cost model in this file takes the place of the shipped one.

    def __post_init__(self) -> None:
        if self.strategy != "auto":
            Spmm.family_named(self.strategy)

    @property
    def contender(self) -> str:
        name = CUSTOM if self.plan else TUNED if self.strategy == "auto" else self.strategy
        effort = "" if self.effort == "default" else f"_{self.effort}"
        return name + effort + "_deterministic" * self.deterministic

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that the planner's functions take."""
        model = read_model(self.model) if self.model else None
        strategy = json.loads(self.plan) if self.plan else self.strategy
        return {"strategy": strategy, "deterministic": self.deterministic, "model": model}


@cache
def read_model(path: str) -> Model:
    return Model.read(Path(path))


@dataclass(frozen=True)
class Case:
    experiment: str
    matrix: Source | Weights
    precision: str
    problem: Problem
    contender: str
    search: Search = field(default_factory=Search)  # A baseline ignores this.
    encode_at: int | None = None  # If this is set, the case uses the strategy that wins at this other width.
    group: str = ""  # This is the matrix's kind, if its suite names one.
    operator: str = SPMM
    quantize: str = ""  # The matrix is quantised in this way first, and `precision` is then that of B and C.

    def __post_init__(self) -> None:
        precision = precision_named(self.precision)
        if width_of(self.operator, self.problem.columns) != self.problem.columns:
            raise InputError(f"{self.operator} has no columns to choose; they go with operator=spmm")
        if self.operator == SPGEMM:
            self._check_spgemm()
        else:
            WIDTHS.checked("columns", self.problem.columns)
        if self.quantize:
            parse_quantisation(self.quantize).check(precision)
            if self.problem.activation_sparsity:
                raise InputError("quantize does not go with sparse activations")
        if self.problem.layout not in ("row", "column"):
            raise InputError(f"unknown layout {self.problem.layout!r}; choose row or column")
        if self.search.plan:
            plan_from(json.loads(self.search.plan), self.problem, precision)

    def _check_spgemm(self) -> None:
        if self.precision not in ("fp32", "fp64"):
            raise InputError(f"spgemm needs the precision fp32 or fp64, not {self.precision}")
        settings = {
            "strategy": self.search.strategy != "auto",
            "plan": self.search.plan,
            "deterministic": self.search.deterministic,
            "effort=sample": self.search.effort == SAMPLE,
            "layout": self.problem.layout != "row",
            "quantize": self.quantize,
            "a suite of shapes": isinstance(self.matrix, Weights),
        }
        if given := [name for name, is_given in settings.items() if is_given]:
            raise InputError(f"{given[0]} does not apply to operator=spgemm")

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Case":
        matrix = (Source if "kind" in fields["matrix"] else Weights)(**fields["matrix"])
        problem, search = Problem(**fields["problem"]), Search(**fields["search"])
        return cls(**{**fields, "matrix": matrix, "problem": problem, "search": search})

    @property
    def is_baseline(self) -> bool:
        return self.contender in RIVALS

    @property
    def is_quantised(self) -> bool:
        """Whether the contender stores integers. Other baselines get the same weights, written out in 16 bits."""
        return bool(self.quantize) and (not self.is_baseline or self.contender in QUANTISED_BASELINES)

    @property
    def operand(self) -> Source | Weights:
        """The matrix to load. Cases that differ only in their activations share it."""
        if isinstance(self.matrix, Weights) and self.matrix.pattern == ACTIVATIONS:
            return replace(self.matrix, pattern="random", sparsity=0.0)
        return self.matrix

    def rounded(self, matrix: Csr) -> Csr:
        if not self.quantize:
            return matrix
        check_density(matrix)
        return quantise(matrix, parse_quantisation(self.quantize))

    @property
    def is_preparation(self) -> bool:
        return self.contender in PREPARATIONS

    @property
    def leader(self) -> "Case | None":
        """The case at the width `encode_at`, whose winner decides this case's strategy."""
        if self.encode_at is None:
            return None
        problem = replace(self.problem, columns=self.encode_at)
        return replace(self, problem=problem, contender=self.search.contender, encode_at=None)

    def following(self, strategy: str) -> "Case":
        """Return this case with its strategy fixed to the one that its leader chose."""
        return replace(self, search=replace(self.search, strategy=strategy), encode_at=None)

    def record(self, machine: Machine, **found: Any) -> Record:
        """Return this case's row, with the fields that a measurement has `found`."""
        weights = self.matrix if isinstance(self.matrix, Weights) else None
        return Record(
            experiment=self.experiment,
            matrix=self.matrix.name,
            group=self.group,
            held_out=bool(self.search.model),
            pattern=weights.pattern if weights else "",
            sparsity=weights.sparsity if weights else None,
            operator=self.operator,
            columns=self.problem.columns,
            precision=str(parse_quantisation(self.quantize)) if self.is_quantised else self.precision,
            b_precision=self.precision if self.is_quantised else "",
            contender=self.contender,
            layout=self.problem.layout,
            cold=self.problem.cold,
            dependent_launch=self.problem.dependent_launch and not (self.is_baseline or self.contender == SERIAL),
            gpu=machine.hardware.name,
            bandwidth_tb_s=machine.bandwidth_tb_s,
            driver=machine.driver,
            compiler=machine.compiler,
            **found,
        )


@dataclass(frozen=True)
class Batch:
    """The cases of one sweep on one matrix, in the form in which the Snakefile hands them to its jobs."""

    machine: Machine
    cases: list[Case]
    pattern: str = ""  # The fetch stage writes this file. Weights have none.
    manifest: str = ""  # The generate stage writes this file. Weights and measures of preparation have none.

    @classmethod
    def read(cls, path: Path) -> "Batch":
        fields = json.loads(path.read_bytes())
        cases = [Case.from_fields(case) for case in fields["cases"]]
        return cls(msgspec.convert(fields["machine"], Machine), cases, fields["pattern"], fields["manifest"])
