import json
import shutil
from functools import partial
from unittest.mock import Mock

import pytest

from gsparse.evaluation.provenance import PIPELINE
from gsparse.ops.spgemm import model, training


@pytest.fixture
def run_tiny(run, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "WEIGHTS", shutil.copy(model.WEIGHTS, tmp_path / "shipped.json"))
    return partial(run, "spgemm_model", f"study.matrices={PIPELINE / 'matrix_example' / 'bibd_9_5.mtx'}")


def test_stored_times_are_fitted_again_and_shipped_only_on_request(run_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "time_phases", timer := Mock(return_value={False: 5.0, True: 9.0}))
    shipped, fitted = model.WEIGHTS.read_text(), tmp_path / "results" / "spgemm_model.json"
    rows = run_tiny(device="emulator")
    assert {(row["phase"], row["time_us"]) for row in rows} == {("count", "5.0"), ("fill", "9.0")}
    assert json.loads(fitted.read_text()).keys() == json.loads(shipped).keys()
    assert model.WEIGHTS.read_text() == shipped != (first := fitted.read_text())

    timer.reset_mock()
    assert run_tiny(device="emulator", journal="another", skip_measured=True, ship=True) == rows
    timer.assert_not_called()
    assert model.WEIGHTS.read_text() == fitted.read_text() == first


@pytest.mark.gpu
def test_both_phases_are_timed_on_a_gpu(run_tiny, tmp_path):
    assert {row["phase"] for row in run_tiny(device="cuda:0")} == {"count", "fill"}
    assert (tmp_path / "results" / "spgemm_model.json").read_text() != model.WEIGHTS.read_text()
