"""Edge lists, as SNAP and KONECT publish them, and as spreadsheets, pandas and NetworkX save them.

The format has no standard, so the first lines decide what the columns mean. The edge from i to j is the entry (i, j).
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.matrices import convert
from gsparse.matrices.formats.text import Block, quote
from gsparse.matrices.limits import MAX_DECLARED_SIDE

SOURCE_WORDS, TARGET_WORDS = {"source", "src", "from"}, {"target", "dst", "tgt", "to", "dest", "destination"}
SOURCES, TARGETS = (
    {word + suffix for word in words for suffix in ("", "id", "idx", "index", "node", "nodeid")}
    for words in (SOURCE_WORDS, TARGET_WORDS)
)
WEIGHTS, VALUES = {"weight", "weights", "edgeweight", "edgeweights"}, {"value", "sign", "rating"}
SHORT_WEIGHTS = {"w", "val"}  # Among more columns, these may as well be a node or a validation mask.
NO_NODES = WEIGHTS | VALUES | {"", "id", "edgeid", "index", "time", "timestamp", "date"}
MOST_UNNAMED_COLUMNS = 4  # These are two nodes, a weight and a time. More would be a dense matrix.
EARLIEST_TIME = 10**8  # Unix time passed this in 1973.

_DATA_LINE = re.compile(r"^[^\S\n]*+[^#%\s,;].*|^[,;].*\w.*", re.MULTILINE)
_KONECT = re.compile(r"\s*% *(sym|asym|bip) .*\n(?:% *(\d{1,18}) +(\d{1,18}) +(\d{1,18}))?")
_SNAP_EDGES = re.compile(r"^# Nodes: \d+ Edges: (\d{1,18})", re.MULTILINE)
_SNAP_UNDIRECTED = re.compile(r"^# Undirected graph", re.MULTILINE)
_NETWORKX_ATTRIBUTES = re.compile(r"\{(?:'weight': ([^,}\s]*))?\}")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class _Layout:
    delimiter: str | None  # None stands for blanks.
    width: int  # Every line has so many fields.
    used: tuple[int, ...]  # These are the fields of the source, the target, and any weight.
    is_named: bool
    header_line: int = 0


def recognises(start: str) -> bool:
    """Return whether the first or second line of data has two numbers, or names a source and a target."""
    lines = [_split(match[0], _delimiter_of(match[0])) for match in islice(_DATA_LINE.finditer(start), 2)]
    has_numbers = any(sum(map(_is_number, fields)) >= 2 for fields in lines)
    return has_numbers or any(map(_names_both_ends, lines))


def parse(blocks: Iterator[Block], weight: str | None = None) -> csr_array:
    """Return the adjacency matrix. `weight` names the column of the weights, if the header does not make it plain."""
    first = next(blocks)
    layout = _find_layout(first, weight)
    parts = [_parse_block(block, layout) for block in chain([first.after(layout.header_line)], blocks)]
    sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
    del parts
    if konect := _KONECT.match(first.text):
        declared, rows, cols = (int(each or 0) for each in konect.groups()[1:])
        if not (sources.all() and targets.all()):
            raise InputError("it has KONECT's header, whose nodes count from 1, but also a node 0")
        sources, targets = sources - 1, targets - 1
    else:
        declared, rows, cols = int(edges[1]) if (edges := _SNAP_EDGES.search(first.text)) else 0, 0, 0
        if not layout.is_named and len(layout.used) == 3:
            _check_unnamed_weights(sources, targets, weights)
    if len(sources) < declared:
        raise InputError(f"{declared} edges declared, {len(sources)} found")

    rows, cols = max(rows, int(sources.max(initial=-1)) + 1), max(cols, int(targets.max(initial=-1)) + 1)
    kind = konect[1] if konect else "sym" if _SNAP_UNDIRECTED.search(first.text) else "asym"
    shape = (rows, cols) if kind == "bip" else (max(rows, cols),) * 2
    if max(shape) > MAX_DECLARED_SIDE:
        raise InputError(f"{max(shape)} nodes are past the limit of {MAX_DECLARED_SIDE}")
    if kind == "sym":
        # KONECT lists each edge once, and a pair that comes again is another edge. SNAP may list both directions.
        mirrored = sources != targets
        if not konect:
            mirrored &= ~np.isin(_keys(targets, sources), _keys(sources, targets))
        sources, targets = np.r_[sources, targets[mirrored]], np.r_[targets, sources[mirrored]]
        weights = np.r_[weights, weights[mirrored]]
    return convert.from_entries(shape, sources, targets, weights)


def _find_layout(block: Block, weight: str | None) -> _Layout:
    match = _DATA_LINE.search(block.text)
    assert match, "the text was recognised"
    delimiter, line = _delimiter_of(match[0]), 1 + block.text.count("\n", 0, match.start())
    fields = _split(match[0], delimiter)
    if not any(map(_is_number, fields[:2])):
        return _Layout(delimiter, len(fields), _used_columns(fields, weight), True, line)
    comment = block.text[: match.start()].rstrip().rpartition("\n")[2]  # SNAP names the columns in a comment.
    comment = comment.rpartition(":")[2].lstrip("#% \t")
    names = _split(comment, _delimiter_of(comment))
    # A sentence may hold "from" and "to" as well, but not at its start and side by side.
    before = len(list(takewhile(lambda name: _plain(name) in NO_NODES, names)))
    if _names_both_ends(names[before : before + 2]):
        if len(names) == len(fields):
            return _Layout(delimiter, len(fields), _used_columns(names, weight), True)
        if before:
            raise InputError(f"line {line} has {len(fields)} fields, but the comment above it names {len(names)}")
    if weight is not None:
        raise InputError(f"cannot choose {weight!r}: no header names the columns of this edge list")
    if not 2 <= len(fields) <= MOST_UNNAMED_COLUMNS:
        raise InputError(
            f"line {line} has {len(fields)} fields, but an edge list without a header has two nodes, a weight and a "
            "time at most; save a dense matrix as .npy"
        )
    return _Layout(delimiter, len(fields), (0, 1, 2)[: len(fields)], False)


def _used_columns(names: list[str], weight: str | None) -> tuple[int, ...]:
    if weight is not None and weight not in names:
        raise InputError(f"the edge list has no column {weight!r}, but {quote(', '.join(names))}")
    weights = _weights(names) if weight is None else [names.index(weight)]
    if len(weights) > 1:
        raise InputError(f"several columns may hold the weights: {quote(', '.join(names[each] for each in weights))}")
    source, target = _ends(names, weights)
    return source, target, *weights


def _weights(names: list[str]) -> list[int]:
    """Return the columns whose names are most like that of a weight."""
    for wanted in WEIGHTS, VALUES:
        if (column := _find(names, wanted)) is not None:
            return [column]
    if sum(map(bool, names)) == 3 and _plain(names[-1]) in SHORT_WEIGHTS:
        return [len(names) - 1]
    of_nodes = _with_word(names, SOURCE_WORDS | TARGET_WORDS | {"node"})
    return [column for column in _with_word(names, WEIGHTS) if column not in of_nodes]


def _ends(names: list[str], weights: list[int]) -> tuple[int, int]:
    """Return the columns of the source and the target."""
    source, target = _find(names, SOURCES), _find(names, TARGETS)
    if source is not None and target is not None:
        return source, target
    named = [column for column, name in enumerate(names) if name]  # pandas leaves its index without a name.
    possible = [column for column in named if column not in weights and _plain(names[column]) not in NO_NODES]
    # Only the first two are searched for words, since a later column may be called source_type or valid_from.
    first_two = [names[column] for column in possible[:2]]
    match _with_word(first_two, SOURCE_WORDS), _with_word(first_two, TARGET_WORDS):
        case [source], [target] if source != target:
            return possible[source], possible[target]
        case [], [] if len(possible) == 2 and possible == named[:2]:
            return possible[0], possible[1]
    raise InputError(f"the header {quote(','.join(names))} must name two of its columns source and target")


def _parse_block(block: Block, layout: _Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lines = _DATA_LINE.findall(_without_attributes(block.text))
    record = [(str(field), np.float64 if field in layout.used else "U1") for field in range(layout.width)]
    options: dict[str, Any] = {"delimiter": layout.delimiter, "comments": None if layout.delimiter else "#"}
    with suppress(ValueError):
        table = np.loadtxt(lines, record, quotechar='"', ndmin=1, **options) if lines else np.empty(0, record)
        nodes = np.stack([table[str(field)] for field in layout.used[:2]])
        weights = table[str(layout.used[2])].copy() if layout.used[2:] else np.ones(len(table))
        is_valid = (nodes >= 0) & (nodes < MAX_DECLARED_SIDE) & (nodes == np.floor(nodes))
        if is_valid.all() and np.isfinite(weights).all():
            return nodes[0].astype(np.int32), nodes[1].astype(np.int32), weights
    for line, text in block.lines():  # This is slower, but it can name the line at fault.
        if _DATA_LINE.match(text) and (fault := _find_fault(text, layout)):
            raise InputError(f"line {line} {fault}")
    raise InputError(f"the lines from {block.first_line} on hold a quote that does not end")


def _find_fault(text: str, layout: _Layout) -> str | None:
    if len(fields := _split(text, layout.delimiter)) != layout.width:
        return f"has {len(fields)} fields, but the first has {layout.width}"
    for node in (fields[field] for field in layout.used[:2]):
        if not _is_number(node) or not (0 <= float(node) < MAX_DECLARED_SIDE and float(node).is_integer()):
            return f"holds the node {quote(node)}; number the nodes from 0 to at most {MAX_DECLARED_SIDE - 1}"
    for weight in (fields[field] for field in layout.used[2:]):
        if not _is_number(weight) or not np.isfinite(float(weight)):
            return f"holds the weight {quote(weight)}, which is not a finite number with a decimal point"
    return None


def _check_unnamed_weights(sources: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
    """Refuse the two other things that three columns without a header often are."""
    if (weights >= EARLIEST_TIME).all():
        raise InputError("the third column may hold times or weights; add a first line such as 'source target time'")
    if weights[0] == len(weights) - 1 > 0 and sources[0] >= sources.max() and targets[0] >= targets.max():
        raise InputError(
            "it may be an edge list, or Matrix Market without its banner; "
            "add that banner, or a first line 'source target weight'"
        )


def _delimiter_of(line: str) -> str | None:
    line = _without_attributes(line).partition("#")[0]
    if "\t" in line:  # Numbers may mix tabs and spaces, but text may hold spaces of its own.
        return None if all(map(_is_number, line.split())) else "\t"
    return next((each for each in ";," if each in line), None)


def _split(line: str, delimiter: str | None) -> list[str]:
    line = _without_attributes(line)
    fields = next(csv.reader([line], delimiter=delimiter), []) if delimiter else line.partition("#")[0].split()
    return [field.strip().strip('"') for field in fields]


def _without_attributes(text: str) -> str:
    """Turn NetworkX's dictionary after each edge into its weight, which is 1 by default."""
    return _NETWORKX_ATTRIBUTES.sub(lambda match: match[1] or "1", text) if "{" in text else text


def _names_both_ends(names: list[str]) -> bool:
    return _find(names, SOURCES) is not None and _find(names, TARGETS) is not None


def _find(names: list[str], wanted: set[str]) -> int | None:
    return next((column for column, name in enumerate(names) if _plain(name) in wanted), None)


def _with_word(names: list[str], words: set[str]) -> list[int]:
    """Return the columns that have one of these words in a name such as source_user or logWeight."""
    return [column for column, name in enumerate(names) if words & {*map(str.lower, _WORD.findall(name))}]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def _keys(rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    return rows.astype(np.int64) << 31 | cols
