"""A results folder of the first release. If it fails to open, fix the reader: never write results-v1 again."""

import csv
import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

from gsparse.core.errors import InputError
from gsparse.evaluation.__main__ import tables_stage
from gsparse.evaluation.store.results import add_study_row, merge, read_measurements, read_study_rows
from gsparse.evaluation.studies.schema import STUDIES

STORED = Path(__file__).with_name("results-v1")
GPU = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_its_rows_and_candidates_give_the_figures_that_they_gave(folder):
    tables_stage([folder])
    claims, ablation = (rows_of(folder / "tables" / "paper" / f"{name}.csv") for name in ("claims", "ablation"))
    results = " ".join(row["result"] for row in claims if row["result"] != "not measured")
    assert results == "4.00 100.7% 100.0% 2.97 3.91 3.47 0.58 1.57 2.55 3.10 3.27 1.67"
    assert [row["N=8"] for row in ablation] == ["1.00", "2.82", "2.97", "3.57", "3.71", "3.71"]
    assert all(f"The rows of {name}.csv" in (folder / "report.html").read_text() for name in ("gcn", "experts"))


def test_a_new_measurement_replaces_just_its_own_row(folder, outcome):
    before = rows_of(folder / "measurements.csv")
    merge(folder, [outcome("cora", experiment="collection", gpu=GPU)])
    after = rows_of(folder / "measurements.csv")
    changed = [(old["time_us"], new["time_us"]) for old, new in zip(before, after, strict=True) if old != new]
    assert changed == [("1.9398", "1")]


@pytest.mark.parametrize("name", ["solver", "decode", "gcn", "experts", "perplexity"])
def test_a_study_finds_its_rows_again(folder, name):
    path, key = STUDIES[name].output(folder), STUDIES[name].key
    before = rows_of(path)
    assert list(read_study_rows(path, key, before[0].get("gpu", "")).values()) == before
    add_study_row(path, key, before[-1])
    after = rows_of(path)
    assert after == [*before[:-1], before[-1] | {"commit": after[-1]["commit"]}]


def resave(path, change=list, encoding="utf-8", **dialect):
    """`change` gets all lines, the headings first."""
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(change(list(csv.reader(path.read_text().splitlines()))))
    path.write_bytes(text.getvalue().encode(encoding))


def with_cells(changes):
    return lambda lines: [[changes.get(cell, cell) for cell in line] for line in lines]


def with_spoilt_ids(lines):
    place = lines[0].index("id")
    return [lines[0], *([*line[:place], "4.63136E+11", *line[place + 1 :]] for line in lines[1:])]


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL, "lineterminator": "\r\n"},
        {"change": with_cells({"True": "TRUE", "False": "FALSE", "0.5": "0.50"})},
        {"change": lambda lines: [line[::-1] for line in (lines[0], *lines[:0:-1])]},
        {"change": lambda lines: [*([*line, "data", "", ""] for line in lines), [], [""] * 5]},
        {"change": with_spoilt_ids},
    ],
)
def test_a_file_that_a_spreadsheet_saved_holds_the_same_rows(folder, form):
    resave(folder / "measurements.csv", **form)
    pd.testing.assert_frame_equal(read_measurements(folder), read_measurements(STORED))
    merge(folder, [])
    pd.testing.assert_frame_equal(read_measurements(folder), read_measurements(STORED))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"delimiter": ";"}, "commas"),
        ({"encoding": "utf-16"}, "UTF-8"),
        ({"change": with_cells({"2:4": "02:04"})}, "row 13: pattern '02:04'"),
        ({"change": with_cells({"205850288279": "2.0585E+11"})}, r"products '2\.0585E\+11'"),
        ({"change": with_cells({"1.9398": "1,9398"})}, "row 9: time_us '1,9398' is no number"),
        ({"change": with_cells({"True": "WAHR"})}, "'WAHR' is neither"),
        ({"change": with_cells({"aloi": "7"})}, "matrix '7' has a key that its id does not stand for"),
        ({"change": with_cells({"bytes": "rows"})}, "two columns called 'rows'"),
        ({"change": lambda lines: [*lines, lines[1]]}, "row 27: .* the key of an earlier row"),
        ({"change": lambda lines: [*lines[:-1], lines[-1][:20]]}, "row 26"),
        ({"change": lambda lines: [lines[0], *(["", *line] for line in lines[1:])]}, "line 2"),
    ],
)
def test_what_a_spreadsheet_changed_is_named_and_left_alone(folder, form, cause):
    resave(folder / "measurements.csv", **form)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=cause):
        merge(folder, [])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_users_own_column_is_kept(folder):
    resave(folder / "measurements.csv", lambda lines: [[*line, "note"] for line in lines])
    merge(folder, [])
    assert {row["note"] for row in rows_of(folder / "measurements.csv")} == {"note"}


def test_a_studys_table_is_guarded_likewise(folder):
    for graph in ("=1+1", "-b", "=1+1"):
        add_study_row(folder / "own.csv", ["graph"], {"graph": graph})
    assert [row["graph"] for row in rows_of(folder / "own.csv")] == ["'=1+1", "'-b"]
    resave(folder / "decode.csv", with_cells({"2:4": "2:04"}))
    with pytest.raises(InputError, match="sparsity '2:04'"):
        read_study_rows(folder / "decode.csv", ["sparsity"])
