"""The Deep Learning Matrix Collection's .smtx: a line of sizes, one of row offsets and one of column indices."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.matrices import convert
from gsparse.matrices.formats.text import Block, quote
from gsparse.matrices.limits import check_declared_size

_STRAY_TEXT = re.compile(r"[^0-9\s]\S*", re.ASCII)

Lines = Iterator[tuple[int, Iterator[tuple[int, str]]]]  # A line can be very long, so it comes in pieces.


def parse(blocks: Iterator[Block]) -> csr_array:
    """Parse an .smtx file. The format holds no values, so every entry is 1."""
    pieces = ((line, text.replace(",", " ").strip()) for block in blocks for line, text in block.lines())
    lines = groupby(filter(itemgetter(1), pieces), itemgetter(0))
    rows, cols, count = map(int, _integers(lines, 3, "sizes (rows, columns, entries)"))
    check_declared_size((rows, cols), count)
    indptr = _integers(lines, rows + 1, "row offsets")
    if indptr[-1] != count:
        raise InputError(f"{count} entries declared, but the row offsets end at {indptr[-1]}")
    indices = _integers(lines, count, "column indices") if count else np.empty(0, np.int32)
    if surplus := next(lines, None):
        line, text = next(surplus[1])
        raise InputError(f"line {line} holds {quote(text)}, after the end of the matrix")
    return convert.from_compressed((rows, cols), indptr, indices, np.ones(count))


def _integers(lines: Lines, count: int, what: str) -> np.ndarray:
    """Return the `count` integers of the next line. Reading stops as soon as there are more."""
    if (numbered := next(lines, None)) is None:
        raise InputError(f"the file ends before the {what}")
    (line, pieces), parts, found = numbered, [], 0
    for _, text in pieces:
        if stray := _STRAY_TEXT.search(text):
            raise InputError(f"line {line} must hold whole numbers from 0 up, but holds {quote(stray[0])}")
        parts.append(np.fromstring(text, np.int64, sep=" "))
        found += len(parts[-1])
        if found > count:
            break
    if found != count:
        more = "more than " if next(pieces, None) else ""
        raise InputError(f"line {line}: {count} {what} expected, {more}{found} found")
    return np.concatenate(parts)
