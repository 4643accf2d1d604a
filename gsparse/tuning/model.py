"""The cost model: a plan's time from its terms.

log(time) = log(overheads + the norm of the limits) + a sum of curves, each a function of one trait
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.files import atomic_path
from gsparse.core.protocol import Terms

NORM = 2  # Limits of equal size overlap in part, and a much larger one hides the others.
ALWAYS = "always"

Columns = dict[str, np.ndarray]  # Each named column has a value for each plan.


class Row(NamedTuple):
    """What the model reads of one plan."""

    family: str
    strategy: str
    terms: Terms


class Table(NamedTuple):
    """The terms of several plans of one family."""

    overheads: Columns
    limits: Columns
    traits: Columns
    strategies: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        def columns(cells: Sequence[dict[str, float]]) -> Columns:
            return {name: np.array([each[name] for each in cells], float) for name in cells[0]}

        overheads, limits, traits = map(columns, zip(*(row.terms[:3] for row in rows), strict=True))
        return cls(overheads, limits, traits, np.array([row.strategy for row in rows]))


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear function of one trait, level beyond its ends."""

    trait: str
    gate: str  # The curve counts always, for the strategy of this name, or in proportion to the trait of this name.
    knots: list[float]
    values: list[float]  # These are natural logarithms of factors on the time.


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
    """The fitted corrections of one family. Without any, it gives the family's own rough estimate."""

    scales: dict[str, float]  # They multiply the overheads and limits.
    curves: list[Curve]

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
    """The fitted corrections of an operation's families, by name."""

    families: dict[str, FamilyModel] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(msgspec.json.decode(Path(path).read_bytes(), type=dict[str, FamilyModel]))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None
        except ValueError:
            raise InputError(f"{path}: this is not a cost model") from None

    def write(self, path: Path) -> None:
        """Write the model as JSON, with a line for each curve."""
        text = json.dumps(asdict(self)["families"])
        with atomic_path(Path(path)) as draft:
            draft.write_text(
                text.replace('{"trait"', '\n  {"trait"').replace(']}, "', ']},\n"').replace(" \n", "\n") + "\n"
            )

    def of_family(self, name: str) -> FamilyModel:
        return self.families.get(name, FamilyModel({}, []))

    def estimates(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the microseconds that are expected of each plan."""
        estimates = np.empty(len(rows))
        for name, (members, table) in split_by_family(rows).items():
            estimates[members] = self.of_family(name).estimates(table)
        return estimates


@functools.cache
def shipped_model(path: Path | None) -> Model:
    """Return the model in an operation's `model_file`, or one without corrections if it has none."""
    return Model.read(path) if path else Model()


def split_by_family(rows: Sequence[Row]) -> dict[str, tuple[list[int], Table]]:
    """Return the indices and the table of each family's rows."""
    members: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        members.setdefault(row.family, []).append(index)
    return {name: (own, Table.of([rows[index] for index in own])) for name, own in members.items()}
