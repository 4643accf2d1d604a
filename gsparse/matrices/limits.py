"""Limits on the sizes of matrices and files, and on the numbers that users type. They are checked before allocating."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gsparse.core.errors import InputError

MAX_SIZE = 2**31 - 1  # Kernels count rows, columns and nonzeros in 32 bits.
# Even an empty row costs memory, so a short header could otherwise claim tens of gigabytes.
# The SuiteSparse collection's largest matrix has 226 million rows.
MAX_DECLARED_SIDE = 2**28
# A compressed file may expand to an allowance plus a multiple of its size.
MAX_EXPANSION = 100
MAX_XZ_EXPANSION = 400  # xz packs the text of a regular matrix by up to about 130 to 1.
TEXT_ALLOWANCE_BYTES = 2**25
ARRAY_ALLOWANCE_BYTES = 2**28  # Arrays need no parsing, and their zeros compress well.
MAX_LINE_CHARACTERS = 2**20
MAX_GAP_CHARACTERS = 2**25  # This much blank space and comment may lie between two numbers.


def check_size(shape: tuple[int, ...], nnz: int = 0, *, max_side: int = MAX_SIZE) -> None:
    """Raise InputError unless the shape has two dimensions, and it and `nnz` are within the limits."""
    if len(shape) != 2:
        raise InputError(f"a matrix has 2 dimensions, but this has {len(shape)}: shape {tuple(shape)}")
    for count, what in zip(shape, ("rows", "columns"), strict=True):
        if count < 0:
            raise InputError(f"a matrix cannot have {count} {what}")
        if count > max_side:
            raise InputError(f"{count} {what} are past the limit of {max_side}")
    if nnz > MAX_SIZE:
        raise InputError(f"{nnz} entries are more than a matrix can hold: the limit is {MAX_SIZE}")


def check_declared_size(shape: tuple[int, ...], nnz: int = 0) -> None:
    """Check a size that a file's header or a generator's arguments announce, against the stricter limit for those."""
    check_size(shape, nnz, max_side=MAX_DECLARED_SIDE)


def check_expansion(unpacked: int, packed: int, allowance: int, factor: int = MAX_EXPANSION) -> None:
    """Refuse compressed data that costs far more to read than its size suggests. Sizes are in bytes."""
    if unpacked > allowance + factor * packed:
        raise InputError(
            f"it expands past the limit for a compressed file, {allowance >> 20} MiB plus {factor} times "
            "its size; if that is intended, store it without compression"
        )


@dataclass(frozen=True)
class Between:
    """The numbers from `low` to `high`, both included: whole numbers only, if `low` is an int."""

    low: float
    high: float

    def checked(self, name: str, value: Any) -> Any:
        """Return `value` as a plain int or float, or raise InputError. YAML's 1e6 is a float, but counts as whole."""
        whole = isinstance(self.low, Integral)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high) or (whole and value != int(value)):
            kind = "a whole number" if whole else "a number"
            raise InputError(f"{name} must be {kind} from {self.low} to {self.high}, not {value!r}")
        return int(value) if whole else float(value)


SEEDS = Between(0, 2**64 - 1)
FRACTIONS = Between(0.0, 1.0)
