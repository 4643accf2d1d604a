"""Fitting recovers terms that are known, and the model is plain data."""

import math

import numpy as np
import pytest

import gsparse
from gsparse.core.protocol import Terms
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.operation import Spmm
from gsparse.tuning.model import NORM, Model, Row, shipped_model
from gsparse.tuning.training import Sample, fit

PLANS = [
    BoxesPlan(name, (), lanes, 1, block_size=size)
    for name in ("banded", "warp_total")
    for lanes in (1, 2, 4, 8, 16)
    for size in (64, 128, 256, 512)
]


def made_up_row(work, plan):
    limits = {"memory": work / plan.lanes, "latency": work * plan.lanes / 20}
    return Row("boxes", plan.name, Terms({"launch": 1.0}, limits, {"log block size": math.log2(plan.block_size)}))


def true_time(work, plan):
    """Memory takes three times its rough cost, blocks of 128 are best, and one strategy is a fifth slower."""
    time = 2 + np.linalg.norm([3 * work / plan.lanes, work * plan.lanes / 20], NORM)
    return time * 1.15 ** abs(math.log2(plan.block_size) - 7) * (1.2 if plan.name == "warp_total" else 1)


def samples(works, noise=0.02):
    random = np.random.default_rng(0)
    return [
        Sample(work, made_up_row(work, plan), true_time(work, plan) * random.lognormal(0, noise))
        for work in works
        for plan in PLANS
    ]


def estimated(model, work, plans):
    return model.estimates([made_up_row(work, plan) for plan in plans])


def test_a_fit_recovers_known_terms_on_a_case_that_it_never_saw():
    model, truth = fit(samples(np.geomspace(0.3, 3000, 30))), np.array([true_time(77, plan) for plan in PLANS])
    estimates = estimated(model, 77, PLANS)
    assert estimates == pytest.approx(truth, rel=0.08)
    assert estimates.argmin() == truth.argmin()
    assert estimated(Model(), 77, PLANS).argmin() != truth.argmin()
    scales = model.families["boxes"].scales
    assert scales["memory"] / scales["latency"] == pytest.approx(3, rel=0.1)


def test_the_same_samples_give_the_same_file_which_gives_the_same_model(tmp_path):
    paths = tmp_path / "first.json", tmp_path / "second.json"
    for path in paths:
        (model := fit(samples([1, 10, 100]))).write(path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert Model.read(paths[0]) == model


def test_few_samples_make_a_model_and_bad_ones_an_error():
    assert fit([]) == Model()
    (only,) = samples([5])[:1]
    rough, fitted = (estimated(model, 5, PLANS[:1])[0] for model in (Model(), fit([only])))
    assert rough < fitted < only.time_us
    for time_us in (0.0, math.nan, math.inf):
        with pytest.raises(gsparse.Error, match="positive times"):
            fit([only._replace(time_us=time_us)])


@pytest.mark.parametrize("text", [None, "", "[]", '{"boxes": {}}', '{"boxes": {"scales": {}, "curves": [{"a": 1}]}}'])
def test_a_file_that_is_no_model_is_refused(text, tmp_path):
    if text is not None:
        (tmp_path / "model.json").write_text(text)
    with pytest.raises(gsparse.Error, match=r"model\.json: (cannot be read|this is not a cost model)"):
        Model.read(tmp_path / "model.json")


def test_the_shipped_model_knows_no_matrix_by_name(data):
    text = Spmm.model_file.read_text().lower()
    assert shipped_model(Spmm.model_file).families["boxes"].curves
    assert [path.stem for path in (data / "matrices").glob("*.npz") if f'"{path.stem.lower()}"' in text] == []
