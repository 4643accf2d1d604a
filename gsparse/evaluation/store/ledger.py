"""Keeps a table of measurements on disk as its rows arrive."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from gsparse.errors import InputError
from gsparse.evaluation.machine import commit
from gsparse.evaluation.store.storage import write_text


def rows_in(path: Path, key: Sequence[str]) -> dict[tuple[str, ...], dict[str, Any]]:
    """By their columns of `key`, followed by their GPU."""
    if not path.exists():
        return {}
    reader = csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig", errors="replace")))
    if reader.fieldnames and not set(key) <= set(reader.fieldnames):
        raise InputError(f"{path}: this is another table: it lacks the columns {', '.join(key)}")
    return {_identity(row, key): row for row in reader}


def record(path: Path, key: Sequence[str], rows: Iterable[dict[str, Any]], **versions: str) -> None:
    """Each row replaces the one with its key and its GPU, so a long experiment can run in pieces."""
    rows_in(path, key)  # another table is refused before anything is measured
    versions["commit"] = commit()
    for row in rows:
        print(*(f"{column}={value}" for column, value in row.items()), flush=True)
        with FileLock(path.with_name(".lock")):  # another process may be adding rows too
            kept = rows_in(path, key) | {_identity(row, key): row | versions}
            table = io.StringIO()
            columns = dict.fromkeys(column for each in kept.values() for column in each)
            writer = csv.DictWriter(table, list(columns), lineterminator="\n")
            writer.writeheader()
            writer.writerows(kept.values())
            write_text(path, table.getvalue())


def _identity(row: dict[str, Any], key: Sequence[str]) -> tuple[str, ...]:
    return (*(str(row[column]) for column in key), row.get("gpu") or "")
