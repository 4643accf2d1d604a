"""The files of a results folder, into which runs merge by key."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from gsparse.errors import InputError
from gsparse.evaluation.store.records import FORMAT, KEY, LATER_COLUMNS, SURVEY, Candidate, Outcome, Record
from gsparse.evaluation.store.spreadsheet import read_csv, write_csv
from gsparse.evaluation.store.storage import as_json, digest, write_text

MEASUREMENTS = "measurements.csv"
CANDIDATES = "candidates.csv.gz"
FEATURES = "features.json"  # the summary of each matrix of the survey
HARDWARE = "hardware.json"  # what the planner knew of each GPU
MEASUREMENT_COLUMNS = [
    *(field.name for field in fields(Record) if field.name not in LATER_COLUMNS),
    "id",
    *LATER_COLUMNS,
]
CANDIDATE_COLUMNS = ["id", *(field.name for field in fields(Candidate))]


def merge(folder: Path, outcomes: Iterable[Outcome]) -> None:
    """Adds these outcomes, each in the place of any row with its key. Every other row keeps its text."""
    newest = {outcome.record.id: outcome for outcome in outcomes}
    records = [asdict(outcome.record) | {"id": key} for key, outcome in newest.items()]
    tried = [asdict(candidate) | {"id": key} for key, outcome in newest.items() for candidate in outcome.candidates]

    measurements = replace_rows(read_rows(folder / MEASUREMENTS, MEASUREMENT_COLUMNS), newest, records)
    candidates = replace_rows(read_rows(folder / CANDIDATES, CANDIDATE_COLUMNS), newest, tried)
    merge_entries(folder / HARDWARE, {each.record.gpu: each.hardware for each in newest.values() if each.hardware})
    write_csv(folder / CANDIDATES, candidates.sort_values("id", kind="stable"))
    write_csv(folder / MEASUREMENTS, measurements.sort_values(list(KEY), key=widths_as_numbers))


def merge_entries(path: Path, new: Mapping[str, Any]) -> None:
    """Updates a JSON object that has a line for each name."""
    if new:
        lines = [f"{as_json(name)}: {as_json(entry)}" for name, entry in sorted({**read_entries(path), **new}.items())]
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read_entries(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_measurements(folder: Path) -> pd.DataFrame:
    return read_typed(folder / MEASUREMENTS, MEASUREMENT_COLUMNS, Record)


def read_candidates(folder: Path) -> pd.DataFrame:
    return read_typed(folder / CANDIDATES, CANDIDATE_COLUMNS, Candidate)


def read_typed(path: Path, columns: Sequence[str], kind: type) -> pd.DataFrame:
    """The rows with the numbers and flags of the dataclass `kind` as such. An empty number is NaN."""
    rows = read_rows(path, columns)
    for field in fields(kind):
        if field.type is bool:
            rows[field.name] = rows[field.name] == "True"
        elif field.type is not str:
            try:
                rows[field.name] = rows[field.name].replace("", "nan").astype(float)
            except ValueError as error:
                raise InputError(f"{path} is damaged: {error}") from error
    return rows


def survey_digest(folder: Path) -> str:
    """Changes with what a cost model is trained on. A row's candidates change only together with the row."""
    rows = read_rows(folder / MEASUREMENTS, MEASUREMENT_COLUMNS)
    surveyed = rows[rows["experiment"] == SURVEY]
    if surveyed.empty:
        raise InputError(f"{folder} holds no {SURVEY} to train a cost model on; set training= to a folder that does")
    return digest([surveyed.to_numpy().tolist(), read_entries(folder / FEATURES), read_entries(folder / HARDWARE)])


def verified_strategies(folder: Path) -> dict[str, str]:
    """The strategy of each verified row, by its id."""
    rows = read_measurements(folder).query("verified")
    return dict(zip(rows["id"], rows["strategy"], strict=True))


def read_rows(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=columns, dtype=str)
    rows = read_csv(path)
    if "format" in rows and (unknown := set(rows["format"]) - {str(FORMAT)}):
        raise InputError(f"{path} has rows of format {min(unknown)!r}, but this gsparse reads format {FORMAT}")
    rows = rows.assign(**{name: "" for name in LATER_COLUMNS if name in columns and name not in rows})
    if missing := [name for name in columns if name not in rows]:
        raise InputError(f"{path} was not written by gsparse: it lacks the column {missing[0]!r}")
    return rows


def replace_rows(rows: pd.DataFrame, ids: Iterable[str], new: list[dict[str, object]]) -> pd.DataFrame:
    cells = pd.DataFrame([{name: as_cell(value) for name, value in row.items()} for row in new], dtype=str)
    return pd.concat([rows[~rows["id"].isin(list(ids))], cells], ignore_index=True).fillna("")


def as_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else str(value)


def widths_as_numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce") if column.name == "columns" else column
