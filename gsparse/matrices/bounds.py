"""Ranges for the numbers that users type into suites and on the command line."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gsparse.core.errors import InputError


@dataclass(frozen=True)
class Between:
    """The numbers from `low` to `high`, both included: whole numbers only, if `low` is an int."""

    low: float
    high: float

    def checked(self, name: str, value: Any) -> Any:
        """`value` as a plain int or float. YAML reads 1e6 as a float, which is still a whole number."""
        whole = isinstance(self.low, Integral)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high) or (whole and value != int(value)):
            kind = "a whole number" if whole else "a number"
            raise InputError(f"{name} must be {kind} from {self.low} to {self.high}, not {value!r}")
        return int(value) if whole else float(value)


SEEDS = Between(0, 2**64 - 1)
FRACTIONS = Between(0.0, 1.0)
