"""The verifier passes right kernels and fails wrong ones."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from gsparse.core.precision import FP16, FP32, PRECISIONS
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.verification import Check, Comparison, IntegerValues, random_check
from gsparse.runtime.devices import open_device
from gsparse.runtime.memory import scratch_pool
from tests.matrix_cases import awkward, scattered, with_row_lengths, with_split_rows
from tests.planning import bench_for, shortlist
from tests.products import WIDTHS


@dataclass(frozen=True)
class Faulty:
    """A plan whose encoder tampers with the values, or whose program loses its launches."""

    plan: object
    dropped: int | None = None
    idle: bool = False

    def __getattr__(self, name):
        return getattr(self.plan, name)

    @property
    def format(self):
        return self

    def encoder(self, matrix):
        encode = self.plan.encoder(matrix)

        def encode_tampered(values):
            values = values.copy()
            if self.dropped is not None:
                values[self.dropped] = 0
            return encode(values)

        return encode_tampered

    def program(self, *arguments):
        program = self.plan.program(*arguments)
        return program._replace(steps=[]) if self.idle else program


def bench_and_plan(matrix, precision, device):
    bench = bench_for(to_csr(matrix, precision), Problem(WIDTHS[precision.name]), device)
    return bench, shortlist(bench.operation.matrix, bench.operation.problem, device.hardware, "block_total")[0]


@pytest.mark.parametrize("longest", [41, 100_000])
@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_one_dropped_nonzero_in_the_longest_row_fails(precision, longest, device):
    bench, plan = bench_and_plan(with_row_lengths([5, longest, 0, 8], longest + 3), precision, device)
    right = bench.trial(plan).measurement
    assert right.verified
    assert (right.time_us is None) == device.emulated
    for place in (0, longest // 2, longest - 1):
        wrong = bench.trial(Faulty(plan, dropped=5 + place)).measurement
        assert (wrong.verified, wrong.time_us) == (False, None)
        assert wrong.failure


def test_unwritten_output_fails_even_where_zero_is_right(device):
    bench, plan = bench_and_plan(with_row_lengths([0, 0, 0], 5), FP16, device)
    assert bench.trial(plan).measurement.verified
    assert not bench.trial(Faulty(plan, idle=True)).measurement.verified
    assert not bench.measure(bench.workload.prepare(Faulty(plan, idle=True))).verified


@pytest.mark.parametrize("density", [0.01, 0.5], ids=["sparse reference", "dense reference"])
@pytest.mark.parametrize("layout", ["row", "column"])
def test_one_nan_infinity_or_stray_element_fails(layout, density, device):
    with device.active():
        check = random_check(to_csr(scattered(50, 300, density), FP32).moved_to(device.xp), columns=3, seed=0)
        comparison = Comparison(check, layout, device)
        c = comparison.c
        assert c.flags.c_contiguous == (layout == "row")
        assert comparison.error_of(lambda stream: None) == np.inf
        c[...] = check.expected
        assert comparison.error() <= 1
        for stray in (np.nan, np.inf, float(c[17, 1]) + 1e-2, float(c[17, 1]) - 1e-2):
            c[17, 1] = stray
            assert comparison.error() > 1


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_the_comparison_finds_the_largest_error_wherever_it_lies(precision, device):
    xp, shape = device.xp, (1031, 3)
    with device.active():
        expected, bound = xp.full(shape, 3.0), xp.full(shape, 4.0)
        bounded = Comparison(Check(precision, None, expected, bound), "row", device)
        exact = Comparison(Check(precision, None, expected.astype(np.float32), None), "row", device)
        for place in [(0, 0), (517, 1), (1030, 2)]:
            for value, share in [(3, 0), (5, 0.5), (-9, 3)]:
                result = expected.copy()
                result[place] = value
                bounded.c[...] = exact.c[...] = precision.pack(result)
                assert (bounded.error(), exact.error()) == (share, np.inf if share else 0)


def test_accumulating_in_16_bits_fails():
    matrix = to_csr(scattered(8, 2000, 1.0), FP16)
    check = random_check(matrix, columns=4, seed=0)
    comparison = Comparison(check, "row", open_device("emulator"))
    terms = matrix.to_dense()[:, :, None].astype(np.float32) * check.b
    comparison.c[...] = terms.sum(axis=1)
    assert comparison.error() <= 1
    comparison.c[...] = terms.astype(np.float16).cumsum(axis=1)[:, -1]
    assert comparison.error() > 1


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=str)
def test_the_integer_check_expects_what_scipy_computes(precision):
    for seed in range(4):
        matrix = to_csr(awkward(seed), precision)
        integers = IntegerValues(matrix, seed)
        check, with_integers = integers.check(columns=9), matrix.with_values(integers.values).to_scipy()
        assert with_integers.data.all()
        assert precision.unpack(check.b).all()
        np.testing.assert_array_equal(check.expected, with_integers @ precision.unpack(check.b))


def test_tuning_never_sees_the_matrixs_own_values(device):
    pattern = scattered(20, 20, 0.3)
    first, second = (bench_and_plan(scale * pattern, FP32, device)[0].operation.matrix.values for scale in (1, np.inf))
    assert first.tolist() == second.tolist()


def test_trials_leave_the_operators_scratch_memory_alone(device):
    bench = bench_for(to_csr(with_split_rows(), FP32), Problem(8), device)
    (plan,) = shortlist(bench.operation.matrix, bench.operation.problem, device.hardware, "thread_bitmap")
    operators_pool = scratch_pool(device)
    with mock.patch.object(operators_pool, "take", side_effect=AssertionError):
        assert bench.trial(plan).measurement.verified


@pytest.mark.parametrize("layout", ["row", "column"])
def test_a_lean_bench_checks_every_column(layout, device):
    bench = bench_for(to_csr(scattered(70, 90, 0.3), FP32), Problem(8, layout), device, lean=True)
    plan = shortlist(bench.operation.matrix, bench.operation.problem, device.hardware, "warp_total")[0]
    assert bench.trial(plan).measurement.verified
    assert not bench.trial(Faulty(plan, dropped=11)).measurement.verified
    with device.active():
        compared, product = bench.workload.comparisons(), bench.workload.prepare(plan)
        comparison = compared.random(layout)
        for column in range(8):
            assert comparison.error_of(product.bind(*comparison.args)) <= 1
            comparison.c[69, column] += 0.01
            assert comparison.error() > 1
        compared.exact.c[...] = compared.exact.check.expected[:, device.xp.arange(8) % 3]
        assert compared.exact.error() == 0
        compared.exact.c[:, 4:] = compared.exact.c[:, :4].copy()
        assert compared.exact.error() == np.inf
