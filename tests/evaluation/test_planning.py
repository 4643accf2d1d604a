"""The survey, the training and the held-out planning, on a pretend GPU that invents its times."""

import json
from pathlib import Path

import pytest

from gsparse.core.errors import InputError
from gsparse.core.precision import FP32
from gsparse.evaluation.__main__ import aggregate_stage, features_stage, train_stage
from gsparse.evaluation.experiments.config import load_suite
from gsparse.evaluation.stages.building import describe
from gsparse.evaluation.stages.learning import read_samples, train
from gsparse.evaluation.store.results import FEATURES, merge, read_candidates, read_entries, read_measurements
from gsparse.evaluation.tables.experiments import write_tables
from gsparse.matrices.convert import to_csr
from gsparse.matrices.sources import expand, load
from gsparse.ops.spmm.boxes.plan import NAMED
from gsparse.ops.spmm.operation import Spmm
from gsparse.tuning.model import Model, shipped_model
from gsparse.tuning.training import fit
from tests.planning import summary_of

COMMITTED = Path(__file__).parents[2] / "results" / "h100"
needs_survey = pytest.mark.skipif(not (COMMITTED / FEATURES).exists(), reason="no survey is committed")

SUITE = """
    +suite.generators.grid={generator:mesh,side:12} +suite.generators.graph={generator:rmat,scale:9}
    +suite.generators.mine={generator:arrow,size:500} +suite.groups={meshes:[grid],graphs:[gr*ph]}
"""
SURVEY = f"{SUITE} columns=8 precision=fp32 results=surveyed"
COLLECTION = f"{SUITE} columns=8 precision=fp32 results=surveyed training=surveyed"


@pytest.fixture
def surveyed(invented_times, jobs_for, carry_out):
    """A results folder with a survey of three matrices, one of which is in no group."""
    jobs, folder = jobs_for(SURVEY, "survey"), Path("surveyed")
    merge(folder, carry_out(jobs, ahead=False))
    for source, pattern, summary in zip(jobs.sources.values(), jobs.patterns(), jobs.features(), strict=True):
        describe(source.name, Path(pattern), Path(summary))
    features_stage(folder / FEATURES, list(map(Path, jobs.features())))
    return folder


def test_a_survey_keeps_every_plan_as_data_and_trains_models_that_lack_a_group(surveyed):
    rows, candidates = read_measurements(surveyed), read_candidates(surveyed)
    assert rows["verified"].all()
    assert [str(Spmm.plan_from_data(json.loads(data))) for data in candidates["data"]] == list(candidates["plan"])
    for search in rows.query("contender == 'gsparse_full'")["id"]:
        assert set(NAMED) <= {json.loads(data)["strategy"] for data in candidates[candidates["id"] == search]["data"]}

    summaries = read_entries(surveyed / FEATURES)
    assert len(list(read_samples(surveyed))) == len(candidates)
    seen = [json.loads(sample.case[0]) for sample in read_samples(surveyed, ["meshes"])]
    assert {name for name, summary in summaries.items() if summary in seen} == {"graph", "mine"}

    (surveyed / FEATURES).unlink()
    with pytest.raises(InputError, match="make features"):
        train(surveyed)


def test_the_collection_is_planned_by_held_out_models_and_judged_by_the_survey(surveyed, jobs_for, carry_out):
    jobs = jobs_for(COLLECTION, "collection")
    groups = {path: jobs.held_out[Path(path).stem] for path in jobs.models(*jobs.batches)}
    planners = {case.matrix.name: case.search.model for batch in jobs.batches.values() for case in batch.cases[:1]}
    assert {name: groups.get(path) for name, path in planners.items()} == {
        "grid": ("meshes",),
        "graph": ("graphs",),
        "mine": None,
    }
    assert set(groups) <= set(jobs.prerequisites(*jobs.shards))
    for path, held_out in groups.items():
        train_stage(surveyed, Path(path), list(held_out))
    assert Model.read(planners["grid"]) != Model.read(planners["graph"])

    merge(surveyed, carry_out(jobs, ahead=False))
    assert (
        jobs_for(COLLECTION, "collection").held_out == jobs.held_out
    )  # There are new rows, but the survey is the same.
    rows = read_measurements(surveyed)
    assert set(rows[rows["held_out"]]["matrix"]) == {"grid", "graph"}
    times = rows.pivot(index="matrix", columns="contender", values="time_us")
    tables = {table.name: table for sections in write_tables(surveyed).values() for table in sections[0].tables}
    assert list(tables["accuracy"].cells["lacking"]) == ["0", "0"]
    assert (times["gsparse"] <= times["gsparse_none"]).all()
    assert "2 of these 3 cases" in tables["accuracy"].note
    assert "3 of the 3" in tables["ablation_cusparse"].note


def test_a_run_that_was_cut_off_keeps_its_finished_rows(surveyed):
    finished = sorted(Path("build/cases").glob("*.json"))[:2]
    aggregate_stage(Path("partial"), finished)
    ids = set(read_measurements(Path("partial"))["id"])
    assert len(ids) == 2
    assert len(read_candidates(Path("partial"))) == read_candidates(surveyed)["id"].isin(ids).sum()


def test_held_out_planning_needs_a_survey(jobs_for):
    with pytest.raises(InputError, match="holds no survey"):
        jobs_for(COLLECTION, "collection")


@needs_survey
def test_the_shipped_model_is_what_the_committed_survey_gives():
    samples = list(read_samples(COMMITTED))
    rows = [sample.row for sample in samples[::50]]
    shipped = shipped_model(Spmm.model_file).estimates(rows)
    assert shipped == pytest.approx(fit(samples).estimates(rows), rel=0.005), "run `make model`"


@needs_survey
@pytest.mark.parametrize("name", ["mesh2d_small", "rmat13", "layer_small"])
def test_the_committed_features_are_what_the_code_computes(name):
    (source,) = expand({"generators": {name: load_suite("training").generators[name]}})
    summary = json.loads(json.dumps(summary_of(to_csr(load(source), FP32))))
    assert read_entries(COMMITTED / FEATURES)[name] == summary, "run `make features model`"
