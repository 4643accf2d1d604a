"""The files of a results folder, into which runs merge by key."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from gsparse.core.errors import InputError
from gsparse.evaluation.store.records import FORMAT, KEY, LATER_COLUMNS, SURVEY, Candidate, Outcome, Record, id_of
from gsparse.evaluation.store.spreadsheet import ADVICE, check_columns, read_csv, refuse, write_csv
from gsparse.evaluation.store.storage import as_json, digest, write_text

MEASUREMENTS = "measurements.csv"
CANDIDATES = "candidates.csv.gz"
FEATURES = "features.json"  # the summary of each matrix of the survey
HARDWARE = "hardware.json"  # what the planner knew of each GPU
NUMBER = r"(?:nan|-?inf|-?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)?"  # or an empty cell
COLUMNS: dict[type, list[str]] = {
    Record: [*(field.name for field in fields(Record) if field.name not in LATER_COLUMNS), "id", *LATER_COLUMNS],
    Candidate: ["id", *(field.name for field in fields(Candidate))],
}


def merge(folder: Path, outcomes: Iterable[Outcome]) -> None:
    """Adds these outcomes, each in the place of any row with its key. Every other row keeps its text."""
    newest = {outcome.record.id: outcome for outcome in outcomes}
    records = [row_of(key, outcome.record) for key, outcome in newest.items()]
    tried = [row_of(key, candidate) for key, outcome in newest.items() for candidate in outcome.candidates]

    stored = measurement_rows(folder)
    measurements = replace_rows(stored, newest, records)
    candidates = replace_rows(read_rows(folder / CANDIDATES, Candidate), newest, tried)
    # A cost model learns from a GPU's entry too, so the entry stays as long as any of the survey's rows does.
    surveyed = stored[(stored["experiment"] == SURVEY) & ~stored["id"].isin(list(newest))]
    kept = set(surveyed["gpu"]) & set(read_entries(folder / HARDWARE))
    gpus = {each.record.gpu: each.hardware for each in newest.values() if each.hardware}
    merge_entries(folder / HARDWARE, {gpu: hardware for gpu, hardware in gpus.items() if gpu not in kept})
    write_csv(folder / CANDIDATES, candidates.sort_values("id", kind="stable"))
    write_csv(folder / MEASUREMENTS, in_order(measurements))


def row_of(key: str, found: Record | Candidate) -> dict[str, object]:
    """Results are published, so a failure takes one line and names none of this machine's folders."""
    failure = re.sub(r"(?<![\w./:])/(?:[^\s/]+/)+", "", " ".join(found.failure.split()))
    return asdict(found) | {"id": key, "failure": failure}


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
    return typed(measurement_rows(folder), Record)


def read_candidates(folder: Path) -> pd.DataFrame:
    return typed(read_rows(folder / CANDIDATES, Candidate), Candidate)


def typed(rows: pd.DataFrame, kind: type) -> pd.DataFrame:
    """Without a user's own columns, and with the numbers and flags of `kind` as such. An empty number is NaN."""
    values = {
        field.name: rows[field.name] == "True" if field.type is bool else numbers_in(rows[field.name])
        for field in fields(kind)
        if field.type is not str
    }
    return rows[COLUMNS[kind]].assign(**values).reset_index(drop=True)


def numbers_in(column: pd.Series) -> pd.Series:
    return column.replace("", "nan").astype(float)


def survey_digest(folder: Path) -> str:
    """Changes with what a cost model is trained on. A row's candidates change only together with the row."""
    rows = measurement_rows(folder)[COLUMNS[Record]]
    surveyed = rows[rows["experiment"] == SURVEY]
    if surveyed.empty:
        raise InputError(f"{folder} holds no {SURVEY} to train a cost model on; set training= to a folder that does")
    return digest([surveyed.to_numpy().tolist(), read_entries(folder / FEATURES), read_entries(folder / HARDWARE)])


def verified_strategies(folder: Path) -> dict[str, str]:
    """The strategy of each verified row, by its id."""
    rows = read_measurements(folder).query("verified")
    return dict(zip(rows["id"], rows["strategy"], strict=True))


def measurement_rows(folder: Path) -> pd.DataFrame:
    """As text. An id follows from its key, so it shows whether that has changed, and can be restored if it is lost."""
    path = folder / MEASUREMENTS
    rows = read_rows(path, Record)
    refuse(path, rows["columns"], ~rows["columns"].str.fullmatch("[0-9]+"), "is no whole number")
    keys = rows[list(KEY)].to_dict("records")
    for key in keys:
        sparsity = float(key["sparsity"]) if key["sparsity"] else None
        key.update(sparsity=sparsity, columns=int(key["columns"]), cold=key["cold"] == "True")
    ids = pd.Series(map(id_of, keys), rows.index, dtype=str)
    changed = rows["id"].str.fullmatch("[0-9a-f]{12}") & (rows["id"] != ids)
    refuse(
        path, rows["matrix"], changed, f"has a key that its id does not stand for; empty the id to keep it, or {ADVICE}"
    )
    refuse(path, rows["matrix"], ids.duplicated(), "has the key of an earlier row; delete one of them")
    return in_order(rows.assign(id=ids))


def read_rows(path: Path, kind: type) -> pd.DataFrame:
    """As text, which is fit for the fields of `kind`."""
    if not path.exists():
        return pd.DataFrame(columns=COLUMNS[kind], dtype=str)
    rows = read_csv(path)
    if "format" in rows:
        refuse(path, rows["format"], rows["format"] != str(FORMAT), f"is not {FORMAT}, which this gsparse reads")
    rows = rows.assign(**{name: "" for name in LATER_COLUMNS if name in COLUMNS[kind] and name not in rows})
    check_columns(path, rows, COLUMNS[kind])
    for field in fields(kind):
        column = rows[field.name]
        if field.type is bool:
            rows[field.name] = column.str.capitalize()  # spreadsheets write TRUE
            refuse(path, column, ~rows[field.name].isin(["True", "False"]), "is neither True nor False")
        elif field.type is not str:
            refuse(path, column, ~column.str.fullmatch(NUMBER), "is no number")
    return rows


def replace_rows(rows: pd.DataFrame, ids: Iterable[str], new: list[dict[str, object]]) -> pd.DataFrame:
    cells = pd.DataFrame([{name: as_cell(value) for name, value in row.items()} for row in new], dtype=str)
    return pd.concat([rows[~rows["id"].isin(list(ids))], cells], ignore_index=True).fillna("")


def as_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else str(value)


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values(list(KEY), key=lambda column: numbers_in(column) if column.name == "columns" else column)
