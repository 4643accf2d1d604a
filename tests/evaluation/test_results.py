import csv
import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

from gsparse.core.errors import InputError
from gsparse.evaluation.provenance import commit
from gsparse.evaluation.store.records import Candidate
from gsparse.evaluation.store.results import add_study_row, merge, read_csv, read_measurements, read_study_rows


def rows_of(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_replaces_only_the_one_with_its_key(tmp_path, outcome):
    merge(tmp_path, [outcome(name, commit="old", candidates=[Candidate(f"old {name}", 2.0)]) for name in "ab"])
    merge(tmp_path, [outcome("a", commit="new", candidates=[Candidate("new a", 3.0)]), outcome("a", gpu="GPU B")])

    rows = rows_of(tmp_path / "measurements.csv")
    assert [(row["gpu"], row["matrix"], row["commit"]) for row in rows] == [
        ("GPU A", "a", "new"),
        ("GPU A", "b", "old"),
        ("GPU B", "a", ""),
    ]
    plans = {row["id"]: row["plan"] for row in rows_of(tmp_path / "candidates.csv.gz")}
    assert plans == {rows[0]["id"]: "new a", rows[1]["id"]: "old b"}


def test_the_order_of_shards_leaves_no_trace(tmp_path, outcome):
    shards = [[outcome("b", columns=128), outcome("a", time_us=1 / 3)], [outcome("b", columns=32)], []]
    for folder, order in (("forwards", shards), ("backwards", shards[::-1])):
        for shard in order:
            merge(tmp_path / folder, shard)
    assert (tmp_path / "forwards/measurements.csv").read_text() == (tmp_path / "backwards/measurements.csv").read_text()
    assert list(read_measurements(tmp_path / "forwards")["columns"]) == [8, 32, 128]


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@SUM(1)", "'quoted", "NA", "007", 'a,"b"', "matrice é"])
def test_a_name_stays_text(tmp_path, outcome, name):
    merge(tmp_path, [outcome(name)])
    merge(tmp_path, [])
    assert rows_of(tmp_path / "measurements.csv")[0]["matrix"][0] not in "=+-@"
    assert list(read_measurements(tmp_path)["matrix"]) == [name]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.replace(",1,", ",2,"), "format '2'"),
        (lambda text: "name,age\nAda,36\n", "lacks the column"),
        (lambda text: "", "not CSV"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_kept(tmp_path, outcome, spoil, cause):
    merge(tmp_path, [outcome()])
    path = tmp_path / "measurements.csv"
    spoilt = spoil(path.read_text())
    path.write_text(spoilt)
    with pytest.raises(InputError, match=cause):
        merge(tmp_path, [outcome("b")])
    assert path.read_text() == spoilt


def test_the_same_candidates_give_the_same_bytes_at_any_time(tmp_path, outcome, monkeypatch):
    contents = set()
    for now in (1e9, 2e9):
        monkeypatch.setattr("time.time", lambda now=now: now)
        merge(tmp_path, [outcome(candidates=[Candidate("a", 2.0, data='{"a":1}')])])
        contents.add((tmp_path / "candidates.csv.gz").read_bytes())
    assert len(contents) == 1


@pytest.mark.parametrize(
    "spoil", [lambda whole: whole[:-12], lambda whole: whole[:12] + bytes(99), lambda whole: b"id"]
)
def test_damaged_candidates_are_refused_and_kept(tmp_path, outcome, spoil):
    merge(tmp_path, [outcome(candidates=[Candidate("a", 2.0)])])
    path = tmp_path / "candidates.csv.gz"
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    with pytest.raises(InputError, match=r"candidates\.csv\.gz"):
        merge(tmp_path, [outcome("b")])
    assert path.read_bytes() == spoilt


def test_a_published_failure_names_no_local_folder(tmp_path, outcome):
    failure = "nvcc refused /home/ada/.cache/k.cu:\n a/b in HB/ash85"
    merge(tmp_path, [outcome(failure=failure, candidates=[Candidate("a", None, failure)])])
    for name in ("measurements.csv", "candidates.csv.gz"):
        assert [row["failure"] for row in rows_of(tmp_path / name)] == ["nvcc refused k.cu: a/b in HB/ash85"]


def test_a_studys_row_replaces_its_own_in_place_and_keeps_the_others(tmp_path):
    path = tmp_path / "new" / "table.csv"
    for row in ({"batch": 1, "time": 5}, {"batch": 8, "time": 6}, {"batch": 1, "time": 12345.6, "note": None}):
        add_study_row(path, ["batch"], row)
    rows = read_study_rows(path, ["batch"]).values()
    assert [(row["batch"], row["time"], row["note"]) for row in rows] == [("1", "12345.6", ""), ("8", "6", "")]
    assert {row["commit"] for row in rows} == {commit()}


def test_a_studys_row_of_another_gpu_replaces_none(tmp_path):
    for time, gpu in enumerate(["A100", "H100", "A100"]):
        add_study_row(tmp_path / "table.csv", ["batch"], {"batch": 1, "time": time, "gpu": gpu})
    assert read_csv(tmp_path / "table.csv")[["gpu", "time"]].to_numpy().tolist() == [["A100", "2"], ["H100", "1"]]


def test_two_writers_of_one_table_keep_each_others_rows(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda batch: add_study_row(tmp_path / "table.csv", ["batch"], {"batch": batch}), range(8)))
    assert sorted(read_study_rows(tmp_path / "table.csv", ["batch"])) == [(str(batch),) for batch in range(8)]
