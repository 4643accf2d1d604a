"""No run changes what a cost model was trained on, unless it was asked to."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gsparse.core.errors import InputError
from gsparse.evaluation.__main__ import aggregate_stage, features_stage
from gsparse.evaluation.provenance import PIPELINE
from gsparse.evaluation.store.records import Candidate, Outcome, read_outcomes, write_json
from gsparse.evaluation.store.results import (
    FEATURES,
    HARDWARE,
    check_outcomes,
    merge,
    merge_entries,
    read_csv,
    read_entries,
    read_measurements,
    survey_digest,
)

SMALL = "suite=generated columns=8 precision=fp32"
PAPER = f"{SMALL} includes=[survey.full,collection]"
SIZE = {"rows": 3, "cols": 4, "nnz": 5}


def outcomes_of(jobs, time_us):
    cases = [case for batch in jobs.batches.values() for case in batch.cases]
    records = [replace(case.record(jobs.machine), verified=True, time_us=time_us, **SIZE) for case in cases]
    return [Outcome(record, [Candidate("a plan", time_us)], hardware={"clock_mhz": time_us}) for record in records]


def experiments_of(jobs):
    return {case.experiment for batch in jobs.batches.values() for case in batch.cases}


@pytest.fixture
def trained(invented_times, jobs_for):
    """A folder with a survey and its summaries. The name `link` leads to it too."""
    outcomes = outcomes_of(jobs_for(SMALL, "survey"), 1.0)
    merge(Path("trained"), outcomes)
    merge_entries(Path("trained", FEATURES), {each.record.matrix: {"size": SIZE} for each in outcomes})
    Path("link").symlink_to("trained")
    return Path("trained")


@pytest.mark.parametrize("training", ["trained", "other"])
def test_the_paper_leaves_the_training_rows_of_any_folder_alone(trained, jobs_for, training):
    shutil.copytree(trained, "other")
    before, candidates = survey_digest(trained), read_csv(trained / "candidates.csv.gz")
    with pytest.warns(UserWarning, match="5 rows of the survey .* not measured again"):
        jobs = jobs_for(f"{PAPER} results=link training={training}", "paper")
    merge(trained, outcomes_of(jobs, 2.0))

    assert set(read_measurements(trained)["experiment"]) == {"survey", "collection"}
    assert survey_digest(trained) == before
    assert len(candidates.merge(read_csv(trained / "candidates.csv.gz"))) == len(candidates)


def test_the_paper_leaves_the_committed_survey_alone(jobs_for):
    committed = PIPELINE / "results" / "h100"
    (hardware,) = read_entries(committed / HARDWARE).values()
    write_json(Path("gpu.json"), {"device": "cuda:0", "hardware": hardware, "driver": "CUDA 13.0", "compiler": ""})
    with pytest.warns(UserWarning, match="not measured again"):
        jobs = jobs_for(f"machine=gpu.json includes=[survey.full,spgemm] results={committed}", "paper")
    assert experiments_of(jobs) == {"spgemm"}


@pytest.mark.parametrize("overrides", ["results=other", "results=trained change_survey=true"])
def test_the_paper_measures_the_survey_elsewhere_or_on_request(trained, jobs_for, overrides):
    for time_us in (2.0, 3.0):
        jobs = jobs_for(f"{PAPER} training=trained {overrides}", "paper")
        assert experiments_of(jobs) == {"survey", "collection"}
        merge(Path(jobs.results), outcomes_of(jobs, time_us))


def test_the_paper_adds_nothing_to_the_data_of_its_own_models(trained, jobs_for):
    with pytest.raises(InputError, match=r"would add 5 rows .* change_survey=true"):
        jobs_for("suite=generated columns=64 includes=survey.full results=link training=trained", "paper")


def test_the_survey_adds_rows_but_replaces_them_only_on_request(trained, jobs_for):
    with pytest.raises(InputError, match=r"would replace 10 of the rows .* change_survey=true"):
        jobs_for(f"{SMALL} results=trained", "survey")
    assert not jobs_for(f"{SMALL} results=trained skip_measured=true", "survey").batches
    assert jobs_for(f"{SMALL} results=trained change_survey=true", "survey").batches
    assert jobs_for("suite=generated columns=64 results=trained", "survey").batches


def test_a_finished_survey_can_be_started_again(trained, jobs_for):
    first = jobs_for(SMALL, "survey")
    (run,) = map(Path, first.runs())
    write_json(run, outcomes_of(first, 1.0))
    assert jobs_for(f"{SMALL} results=trained", "survey").runs() == first.runs()
    check_outcomes(trained, read_outcomes(run))


@pytest.mark.parametrize("time_us", [2.0, None], ids=["measured", "failed"])
def test_outcomes_that_are_merged_by_hand_are_checked_too(trained, jobs_for, time_us):
    write_json(Path("new.json"), outcomes_of(jobs_for(SMALL, "survey"), time_us))
    before = {path: path.read_bytes() for path in trained.iterdir()}
    with pytest.raises(InputError, match="--change-survey"):
        aggregate_stage(trained, [Path("new.json")])
    assert {path: path.read_bytes() for path in before} == before


def test_another_matrix_takes_a_surveyed_ones_summary_only_on_request(trained):
    name = read_measurements(trained)["matrix"][0]
    same, other = {name: {"size": SIZE, "version": 2}}, {name: {"size": SIZE | {"nnz": 6}}}
    write_json(Path("same.json"), same), write_json(Path("other.json"), other)

    features_stage(trained / FEATURES, [Path("same.json")])
    with pytest.raises(InputError, match=f"another matrix called {name}"):
        features_stage(trained / FEATURES, [Path("other.json")])
    assert read_entries(trained / FEATURES)[name] == same[name]

    stage = [sys.executable, "-m", "gsparse.evaluation", "features", "--change-survey"]
    subprocess.run([*stage, "--", trained / FEATURES, "other.json"], check=True)
    assert read_entries(trained / FEATURES)[name] == other[name]


def test_what_is_known_of_a_gpu_stays_as_long_as_any_row_of_its_survey(tmp_path, outcome):
    def clock_after(experiment, matrices, clock):
        merge(tmp_path, [replace(outcome(each, experiment=experiment), hardware={"mhz": clock}) for each in matrices])
        return read_entries(tmp_path / HARDWARE)["GPU A"]["mhz"]

    assert clock_after("test", "a", 1) == 1
    assert clock_after("survey", "a", 2) == 2
    assert clock_after("test", "a", 3) == 2
    assert clock_after("survey", "b", 4) == 2
    assert clock_after("survey", "ab", 5) == 5
