"""Suites and tables as people save them after an edit."""

import shutil

import pytest

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments import config
from gsparse.evaluation.store.results import read_csv


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"files:\n\t- a.mtx\n", r"mine\.yaml.*line 2.*spaces, not tabs"),
        (b"files: [a.mtx\n", r"not YAML.*mine\.yaml"),
        (b"files: [a]\nfiles: [b]\n", "duplicate key files"),
        ("# by José\nfiles: [a.mtx]\n".encode("latin-1"), "'# by Jos.' is not UTF-8"),
        ("files: [a.mtx]\n".encode("utf-16"), "not UTF-8"),
        (b"file: [a.mtx]\n", "suite/mine.*'file' not in"),
        (b"42\n", "only a single value"),
        (b"files: &all [*all]\n", "holds itself"),
        (b"defaults: base\n", "suite/mine.*must be a list"),
        (b"defaults: [{a: b, c: d}]\n", "suite/mine.*Too many keys"),
        (b"defaults: [{3: a}]\n", "faulty defaults"),
        (b"# @package\nfiles: []\n", "header.*@package"),
    ],
)
def test_a_faulty_suite_gets_one_line_that_names_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(config, "CONF", shutil.copytree(config.CONF, tmp_path / "conf"))
    (config.CONF / "suite" / "mine.yaml").write_bytes(content)
    with pytest.raises(InputError, match=rf"\A.*{cause}.*\Z"):
        config.load_suite("mine")


@pytest.mark.parametrize("blank", ["\n", "\r\n", " \t\n", ",\n"])
@pytest.mark.parametrize(("place", "rows"), [(0, [3, 4]), (1, [3, 4]), (2, [2, 4]), (3, [2, 3])])
def test_a_blank_line_in_a_table_is_skipped_but_counted(tmp_path, blank, place, rows):
    lines = ["matrix,time\n", "a,1\n", "b,2\n"]
    lines.insert(place, blank)
    (tmp_path / "a.csv").write_text("".join(lines), encoding="utf-8-sig")
    cells = read_csv(tmp_path / "a.csv")
    assert (cells.to_dict("list"), list(cells.index)) == ({"matrix": ["a", "b"], "time": ["1", "2"]}, rows)


def test_a_title_above_a_table_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("My results,,\nmatrix,time,plan\na,1,x\n")
    with pytest.raises(InputError, match="no title above it"):
        read_csv(tmp_path / "a.csv")
