"""CSV whose cells a spreadsheet never runs as formulas, and that can be read again after one has saved it."""

import io
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from gsparse.core.errors import InputError
from gsparse.evaluation.store.storage import write_text
from gsparse.matrices.formats.text import decompressed

# A leading apostrophe marks a cell as text. One that is already there is doubled, so that reading undoes the change.
FORMULA_START = r"^(?=[=+\-@\t\r'])"
# What a spreadsheet makes of a long number, and of a pattern such as 2:4, which it takes for a time of day.
REWRITTEN = r"(?:\d(?:\.\d+)?E\+\d+|0\d:\d\d|\d+:0\d|\d+:\d\d:\d\d(?: [AP]M)?)"
FREE_TEXT = ("matrix", "graph", "id")
ADVICE = "restore the file, and let a spreadsheet import its columns as text"


def write_csv(path: Path, cells: pd.DataFrame) -> None:
    guarded = cells.replace(FORMULA_START, "'", regex=True)
    write_text(path, guarded.to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path) -> pd.DataFrame:
    """Every cell as text: a matrix called NA or 007 keeps its name. The index is a spreadsheet's number of the row."""
    try:
        with decompressed(path) as stream:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig").read()
        table = re.sub(r"\A[\s,]*\n", "", text)  # pandas counts the columns on the first line
        # With a header, pandas would rename a repeated heading, and make an index of a surplus cell.
        cells = pd.read_csv(io.StringIO(table), header=None, dtype=str, keep_default_na=False, skip_blank_lines=False)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not CSV in UTF-8, with commas and a first line of headings: {cause}") from error
    first_row = text.count("\n", 0, len(text) - len(table)) + 1
    cells = cells.fillna("").replace("^'", "", regex=True).set_axis(cells.index + first_row)
    filled = cells.map(str.strip) != ""
    cells = cells.loc[filled.any(axis=1) | (cells.index == first_row), filled.any()]
    headings = pd.Index(cells.iloc[0].tolist()).str.strip()
    if (headings == "").sum() > 1:
        raise InputError(f"{path} must start with a line that has a heading for each column, and no title above it")
    if headings.has_duplicates:
        raise InputError(f"{path} has two columns called {headings[headings.duplicated()][0]!r} in its first line")
    return cells.iloc[1:].set_axis(headings, axis=1)


def check_columns(path: Path, cells: pd.DataFrame, names: Collection[str]) -> None:
    """They must be there, and hold nothing that a spreadsheet has rewritten."""
    for name in names:
        if name not in cells:
            hint = "; its cells must be separated by commas" if len(cells.columns) == 1 else ""
            raise InputError(f"{path} was not written by gsparse: it lacks the column {name!r}{hint}")
        if name not in FREE_TEXT:
            refuse(path, cells[name], cells[name].str.fullmatch(REWRITTEN), f"is not what gsparse wrote; {ADVICE}")


def refuse(path: Path, column: pd.Series, is_wrong: pd.Series, cause: str) -> None:
    """Names the first wrong cell, if there is one."""
    if is_wrong.any():
        row = is_wrong.idxmax()
        raise InputError(f"{path}, row {row}: {column.name} {column[row]!r} {cause}")
