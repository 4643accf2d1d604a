"""CSV whose cells a spreadsheet shows as they are, and never runs as formulas."""

import zlib
from gzip import BadGzipFile
from pathlib import Path

import pandas as pd

from gsparse.errors import InputError
from gsparse.evaluation.store.storage import write_text

# A leading apostrophe marks a cell as text. One that is already there is doubled, so that reading undoes the change.
FORMULA_START = r"^(?=[=+\-@\t\r'])"


def write_csv(path: Path, cells: pd.DataFrame) -> None:
    guarded = cells.replace(FORMULA_START, "'", regex=True)
    write_text(path, guarded.to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path) -> pd.DataFrame:
    """Every cell as text: a matrix called NA or 007 keeps its name, and a number its digits."""
    try:
        cells = pd.read_csv(path, dtype=str, keep_default_na=False)
    except (ValueError, EOFError, BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not readable as CSV: {' '.join(str(error).split())}") from error
    return cells.fillna("").replace("^'", "", regex=True)
