"""A repeated product describes its launches as data, and they compute what its call does."""

import numpy as np
import pytest

from gsparse.core.precision import FP32
from gsparse.core.xp import to_host
from gsparse.matrices.convert import to_csr
from gsparse.ops.spgemm.operation import Problem, Spgemm
from gsparse.ops.spgemm.plan import default_plan, panel_plans
from tests.matrix_cases import scattered


@pytest.mark.parametrize("with_panel", [False, True])
def test_the_launches_of_a_repeated_product_give_its_result(device, with_panel):
    operation = Spgemm.from_matrix(to_csr(scattered(60, 60, 0.2), FP32), Problem(repeated=True))
    workload, arguments = operation.workload(device), (operation.sizes, FP32, device.hardware)
    plan = panel_plans(*arguments)[0] if with_panel else default_plan(*arguments)
    runner = workload.prepare(plan)
    c = runner.bind(workload.a, workload.b)(0)
    expected = to_host(c.values).copy()

    c.values.fill(np.nan)
    for launch in runner.launches(workload.a, workload.b):
        device.launcher(launch.source, launch.config)(launch.pack(), 0)
    assert np.allclose(to_host(c.values), expected, atol=1e-5)
    assert operation.with_problem(Problem()).prepare(plan, device).launches(workload.a, workload.b) is None
