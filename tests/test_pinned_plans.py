"""An operator's plan as the strategy of another."""

from contextlib import suppress

import pytest

import gsparse
from gsparse.core.errors import PlanError
from tests.matrix_cases import scattered
from tests.products import STRATEGIES, WIDTHS, assert_multiplies, suited, untuned

A, OTHER = scattered(40, 40, 0.2), scattered(70, 90, 0.1)


@pytest.mark.parametrize("strategy", ["banded", "tile_bitmap", "split", {"warp": "rows(1)"}], ids=str)
def test_a_plan_serves_another_matrix_as_it_is(strategy, device_name, device):
    plan = untuned(A, device_name, strategy).plan
    op = gsparse.compile(OTHER, columns=WIDTHS["fp16"], precision="fp16", strategy=plan, device=device_name)
    assert op.plan == plan
    assert_multiplies(op, OTHER, device)


@pytest.mark.slow
@pytest.mark.parametrize("precision", WIDTHS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_in_another_precision_it_is_right_or_refused(strategy, precision, device_name, device):
    plan, matrix = untuned(suited(A, strategy), device_name, strategy).plan, suited(OTHER, strategy)
    op = None
    with suppress(PlanError):
        op = gsparse.compile(matrix, columns=3, precision=precision, strategy=plan, device=device_name)
    assert op or precision != "fp16"
    if op:
        assert_multiplies(op, matrix, device, columns=3)


def test_it_keeps_its_threshold_and_needs_its_quantisation():
    settings = {"precision": "fp16", "device": "emulator"}
    plan = gsparse.compile(A, strategy={"activations": {"threshold": 2}}, **settings).plan
    assert "threshold 2" in str(gsparse.compile(OTHER, strategy=plan, **settings).plan)

    plan = gsparse.compile(A, quantize="int8", **settings).plan
    assert gsparse.compile(OTHER, strategy=plan, quantize="int8", **settings).plan == plan
    with pytest.raises(gsparse.Error, match=r"cannot serve this matrix: .*int8"):
        gsparse.compile(OTHER, strategy=plan, **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "split"}, {"strategy": "activations"}, {"quantize": "int4-g32"}], ids=str
)
def test_its_printed_form_is_refused_with_the_way_that_works(settings):
    plan = gsparse.compile(A, precision="fp16", device="emulator", **settings).plan
    with pytest.raises(gsparse.Error, match=r"pass op\.plan itself"):
        gsparse.compile(A, strategy=str(plan), device="emulator")
