"""Guards the rows from which a cost model can be trained against runs that do not mean to change them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from gsparse.core.errors import InputError
from gsparse.evaluation.store.records import EMULATOR, SURVEY, Outcome
from gsparse.evaluation.store.results import FEATURES, as_cell, read_entries, read_measurements

SIZES = ["rows", "cols", "nnz"]


def training_rows(folder: Path) -> pd.DataFrame:
    """Returns the survey's timed rows whose matrices are described, which only a run of the survey itself does."""
    rows, described = read_measurements(folder), list(read_entries(folder / FEATURES))
    return rows[(rows["experiment"] == SURVEY) & (rows["gpu"] != EMULATOR) & rows["matrix"].isin(described)]


def refuse_replacing(folder: Path, ids: Iterable[str], remedy: str) -> None:
    rows = training_rows(folder)
    if count := (rows["verified"] & rows["id"].isin(set(ids))).sum():
        raise InputError(f"this would replace {count} of the rows in {folder} that train the cost model; {remedy}")


def check_outcomes(folder: Path, outcomes: Iterable[Outcome]) -> None:
    """The same outcomes may be merged again, as they are when a run resumes or its tables are rebuilt."""
    stored = {row.id: as_cell(row.time_us) for row in training_rows(folder).itertuples()}
    changed = (each.record.id for each in outcomes if as_cell(each.record.time_us) != stored.get(each.record.id))
    refuse_replacing(folder, changed, "use another folder, or allow it with change_survey=true (--change-survey)")


def check_summaries(folder: Path, summaries: Mapping[str, Any]) -> None:
    """A summary is stored under its matrix's name alone, so another matrix of that name must not take its place."""
    sizes = training_rows(folder).dropna(subset=SIZES).groupby("matrix")[SIZES]
    for name, stored in sizes:
        if name in summaries and not (stored == [summaries[name]["size"][key] for key in SIZES]).all(axis=1).any():
            raise InputError(
                f"the survey in {folder} was measured on another matrix called {name}; "
                "rename this one, use another folder, or allow it with change_survey=true"
            )
