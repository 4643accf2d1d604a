"""Keeps a program's table of measurements on disk as its rows arrive."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gsparse.evaluation.machine import commit
from gsparse.evaluation.store.results import check_columns, read_csv, write_csv
from gsparse.runtime.timing import locked


def rows_in(path: Path, key: Sequence[str]) -> dict[tuple[str, ...], dict[str, str]]:
    """By their columns of `key`, followed by their GPU."""
    if not path.exists():
        return {}
    cells = read_csv(path)
    check_columns(path, cells, key)
    return {_identity(row, key): row for row in cells.to_dict("records")}


def record(path: Path, key: Sequence[str], rows: Iterable[dict[str, Any]], **versions: str) -> None:
    """Each row replaces the one with its key and its GPU, so a long experiment can run in pieces."""
    rows_in(path, key)  # another table is refused before anything is measured
    path.parent.mkdir(parents=True, exist_ok=True)
    versions["commit"] = commit()
    for row in rows:
        print(*(f"{column}={value}" for column, value in row.items()), flush=True)
        cells = {column: "" if value is None else str(value) for column, value in row.items()} | versions
        with locked(path.with_name(".lock")):  # another process may be adding rows too
            kept = rows_in(path, key) | {_identity(cells, key): cells}
            write_csv(path, pd.DataFrame(list(kept.values())).fillna(""))


def _identity(row: dict[str, str], key: Sequence[str]) -> tuple[str, ...]:
    return (*(row[column] for column in key), row.get("gpu", ""))
