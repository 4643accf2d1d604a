"""The cost model: a plan's time from its terms. See docs/planner.md.

log(time) = log(overheads + the norm of the limits) + a sum of curves, each a function of one trait
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.files import atomic_path
from gsparse.core.precision import Precision
from gsparse.ops.spmm import FAMILIES, family_name
from gsparse.ops.spmm.family import Plan, Problem, Summary, Terms
from gsparse.runtime.device import Hardware

SHIPPED = Path(__file__).with_name("model.json")
NORM = 2  # limits of equal size overlap in part; a much larger one hides the others
ALWAYS = "always"

Columns = dict[str, np.ndarray]  # a value for each plan, by name


class Table(NamedTuple):
    """The terms of several plans of one family."""

    overheads: Columns
    limits: Columns
    traits: Columns
    strategies: np.ndarray

    @classmethod
    def of(cls, plans: Sequence[Plan], terms: Sequence[Terms]) -> Self:
        def columns(rows: Sequence[dict[str, float]]) -> Columns:
            return {name: np.array([row[name] for row in rows], float) for name in rows[0]}

        overheads, limits, traits = map(columns, zip(*(each[:3] for each in terms), strict=True))
        return cls(overheads, limits, traits, np.array([plan.name for plan in plans]))


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear function of one trait, level beyond its ends."""

    trait: str
    gate: str  # where it counts: always, for one strategy, or to the degree that a gate of `Basis` is open
    knots: list[float]
    values: list[float]  # natural logarithms of factors on the time


class Basis:
    """The first estimate of each plan's time, and what the curves that correct it may read."""

    def __init__(self, table: Table, scales: Mapping[str, float]) -> None:
        overheads, limits = (
            {name: scales.get(name, 1.0) * column for name, column in kind.items()}
            for kind in (table.overheads, table.limits)
        )
        norm = sum(limit**NORM for limit in limits.values()) ** (1 / NORM)
        self.costs = overheads | {name: limit * (limit / norm) ** (NORM - 1) for name, limit in limits.items()}
        self.microseconds = sum(self.costs.values())
        shares = {f"share of {name}": cost / self.microseconds for name, cost in self.costs.items()}
        self.traits = table.traits | shares | {"log estimate": np.log2(self.microseconds)}
        self._strategies = table.strategies

    def gate(self, name: str) -> np.ndarray:
        if name == ALWAYS:
            return np.ones(len(self._strategies))
        return self.traits.get(name, self._strategies == name)


@dataclass(frozen=True)
class FamilyModel:
    """Without scales or curves, it is the family's own rough estimate."""

    scales: dict[str, float] = field(default_factory=dict)  # of the overheads and limits
    curves: list[Curve] = field(default_factory=list)

    def corrections(self, basis: Basis) -> list[tuple[Curve, np.ndarray]]:
        return [
            (curve, basis.gate(curve.gate) * np.interp(basis.traits[curve.trait], curve.knots, curve.values))
            for curve in self.curves
            if curve.trait in basis.traits
        ]

    def estimates(self, table: Table) -> np.ndarray:
        basis = Basis(table, self.scales)
        return basis.microseconds * np.exp(sum(correction for _, correction in self.corrections(basis)))


@dataclass(frozen=True)
class Model:
    families: dict[str, FamilyModel] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            families = json.loads(Path(path).read_bytes())
            return cls(
                {
                    name: FamilyModel(family["scales"], [Curve(**curve) for curve in family["curves"]])
                    for name, family in families.items()
                }
            )
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{path}: this is not a cost model") from None

    def write(self, path: Path) -> None:
        """As JSON, with a line for each curve."""
        text = json.dumps(asdict(self)["families"])
        with atomic_path(Path(path)) as draft:
            draft.write_text(
                text.replace('{"trait"', '\n  {"trait"').replace(']}, "', ']},\n"').replace(" \n", "\n") + "\n"
            )

    def of_family(self, name: str) -> FamilyModel:
        return self.families.get(name, FamilyModel())

    def estimates(self, plans: Sequence[Plan], terms: Sequence[Terms]) -> np.ndarray:
        """Microseconds for each plan."""
        estimates = np.empty(len(plans))
        for name, (members, table) in tables_of(plans, terms).items():
            estimates[members] = self.of_family(name).estimates(table)
        return estimates


@functools.cache
def shipped() -> Model:
    return Model.read(SHIPPED)


def terms_of(summary: Summary, plan: Plan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    return FAMILIES[family_name(plan)].terms(summary, plan, problem, precision, hardware)


def tables_of(plans: Sequence[Plan], terms: Sequence[Terms]) -> dict[str, tuple[list[int], Table]]:
    """For each family among the plans, which are its own, and their table."""
    members: dict[str, list[int]] = {}
    for index, plan in enumerate(plans):
        members.setdefault(family_name(plan), []).append(index)
    return {name: (own, Table.of([plans[i] for i in own], [terms[i] for i in own])) for name, own in members.items()}
