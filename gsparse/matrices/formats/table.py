"""Parses lines of numbers in bulk, and finds the line at fault when that fails."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gsparse.core.errors import InputError
from gsparse.matrices.formats.streams import quoted
from gsparse.matrices.formats.text import Block

_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)


def numbers_in(block: Block, columns: tuple[str, ...]) -> np.ndarray:
    """A row for each line that is not blank or a comment. `columns` names its numbers: indices, and a "value"."""
    lines = _without_fortran_exponents(block.text).split("\n")
    for index_type in (np.int64, np.float64):  # integers parse faster, but some programs write an index as 1.0
        record = [(name, np.float64 if name == "value" else index_type) for name in columns]
        with suppress(ValueError):
            records = np.loadtxt(lines, record, comments="%", ndmin=1)
            numbers = np.stack([records[name] for name in columns], axis=1, dtype=np.float64)
            if not np.isinf(numbers).any():
                return numbers
    # Slower, but it knows the line, and it can tell a written infinity from an overflow.
    return np.array([_parse_line(fields, line, columns) for line, fields in data_lines(block)])


def data_lines(block: Block) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is not blank or a comment."""
    for line, text in block.lines():
        if fields := text.partition("%")[0].split():
            yield line, fields


def number_in(field: str, line: int) -> float:
    if not _NUMBER.fullmatch(field):
        advice = "; use a decimal point, and spaces between fields" if "," in field or ";" in field else ""
        raise InputError(f"line {line} holds {quoted(field)}, which is not a number{advice}")
    number = float(_without_fortran_exponents(field))
    if abs(number) == np.inf and "inf" not in field.lower():
        raise InputError(f"line {line} holds {quoted(field)}, which overflows fp64")
    return number


def _parse_line(fields: list[str], line: int, columns: tuple[str, ...]) -> list[float]:
    numbers = [number_in(field, line) for field in fields]
    if len(numbers) != len(columns):
        fault = f"no {columns[len(numbers)]}" if len(numbers) < len(columns) else f"{len(numbers)} numbers"
        raise InputError(f"line {line} has {fault}, but the header calls for '{' '.join(columns)}' on each line")
    return numbers


def _without_fortran_exponents(text: str) -> str:
    return text.replace("D", "e").replace("d", "e")
