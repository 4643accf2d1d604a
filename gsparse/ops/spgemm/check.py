"""Checks a plan's kernels one at a time, each on a small product whose rows all go to that kernel."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy.sparse

from gsparse.ops.spgemm.launch import BinKernel, Kernel, Kernels, build
from gsparse.ops.spgemm.phases import Analysis, Compressed, NotSortedCsr, addresses_of, sizes_of
from gsparse.ops.spgemm.plan import Bin, SpgemmPlan
from gsparse.ops.spgemm.schedule import Schedule
from gsparse.runtime.arrays import library_on
from gsparse.runtime.checks import WrongKernelError, ensure_checked, has_passed, is_within_rounding, log_fallback

MOST_WAYS, MOST_PRODUCTS, PANEL_WIDTH = 160, 2048, 96


def check_kernels(kernels: Kernels, wanted: Sequence[Kernel]) -> None:
    """Compiles and checks these kernels of a plan. One that fails gets a stand-in, or else raises WrongKernelError."""
    device, plan = kernels.device, kernels.plan
    is_new = not all(has_passed(device, kernel.source) for kernel in wanted)
    # The last counting bin takes any row, so it can count the rows on which any other kernel is tried.
    build([*wanted, kernels.counting[-1], *kernels.filling[: bool(plan.panel)]] if is_new else wanted)
    for kernel in wanted:
        try:
            ensure_checked(device, [kernel.source], f"the plan {plan}", partial(_is_right, kernels, kernel))
        except WrongKernelError as error:
            if not (stand_in := kernels.stand_in_for(kernel)):
                raise
            log_fallback(error)
            check_kernels(kernels, [stand_in])
        else:
            kernel.is_checked = True


def _is_right(kernels: Kernels, kernel: Kernel, stream: int) -> bool:
    """Counting is judged by C's offsets. Filling is judged by all of C, when it is new and when it is filled again."""
    plan, precision, memory = kernels.plan, kernels.precision, library_on(kernels.device)
    served, fills = (kernel.served, kernel.fills) if isinstance(kernel, BinKernel) else (plan.counting[-1], False)
    if plan.panel:
        served, fills = plan.panel._replace(span=PANEL_WIDTH), True
        trial = SpgemmPlan((served,), plan.filling, plan.blind, min(plan.parts, 2))
    elif fills:
        trial = SpgemmPlan(plan.counting[-1:], (served,))
    else:
        trial = SpgemmPlan((served, served), plan.filling, plan.blind)

    left, right = sample_operands(served, fills, precision.dtype)
    a, b = (
        Compressed(each.shape, *(memory.from_host(array) for array in _arrays(each, kernels.index)))
        for each in (left, right)
    )
    schedule = Schedule(Kernels(kernels.device, trial, precision, kernels.index, trusted=True), sizes_of(a, b))
    analysis = Analysis(schedule, memory, addresses_of(memory, a), addresses_of(memory, b))
    try:
        analysis.count()
    except NotSortedCsr:
        return False
    expected = (left.astype(np.float64) @ right.astype(np.float64)).sorted_indices()  # No positive terms cancel.
    if analysis.entries != expected.nnz or not np.array_equal(memory.to_host(analysis.offsets), expected.indptr):
        return False
    if not fills:
        return True
    c = analysis.fill()
    if not np.array_equal(memory.to_host(c.columns), expected.indices):
        return False
    again = memory.from_host(np.full(expected.nnz, np.nan, precision.dtype))
    analysis.fill_again(a.values, b.values, c.columns, again)
    return all(is_within_rounding(values, expected.data, expected.data, precision) for values in (c.values, again))


def sample_operands(served: Bin, fills: bool, dtype: np.dtype) -> tuple[scipy.sparse.csr_array, ...]:
    """Returns A and B, such that the rows of C range from empty to the bin's limits, or past those of a last bin."""
    rng = np.random.default_rng(0)
    most = min(served.products, served.entries, MOST_PRODUCTS)
    width = min(served.span, 8 * most)
    if served.is_last:
        most, width = 2 * served.entries if fills else most, served.span + 1024
    in_use = rng.choice(width, min(width, 3 * most // 2), replace=False)  # They are few, so that products meet.
    ways = min(served.ways, MOST_WAYS)
    lengths = np.resize([0, 1, 2, 3, *np.geomspace(1, max(most // 3, 1), 12).astype(int)], 2 * MOST_WAYS)
    lengths = np.minimum(lengths, len(in_use))

    def row_of_a(products: float) -> np.ndarray:
        order = rng.permutation(len(lengths))
        order = order[lengths[order] <= max(products / rng.choice((2, 3, 32)), 1)][:ways]
        return order[lengths[order].cumsum() <= products]

    budgets = [0, *np.geomspace(2, most, 40 if served.team <= 32 else 4), most]
    a = _matrix_of([row_of_a(each) for each in budgets], len(lengths), dtype)
    return a, _matrix_of([rng.choice(in_use, length, replace=False) for length in lengths], width, dtype)


def _matrix_of(rows: list[np.ndarray], width: int, dtype: np.dtype) -> scipy.sparse.csr_array:
    columns, offsets = np.concatenate([np.sort(row) for row in rows]), np.cumsum([0, *map(len, rows)])
    values = np.random.default_rng(width).uniform(0.5, 1.5, len(columns)).astype(dtype)
    return scipy.sparse.csr_array((values, columns, offsets), (len(rows), width))


def _arrays(matrix: scipy.sparse.csr_array, index: np.dtype) -> tuple[np.ndarray, ...]:
    return matrix.indptr.astype(index), matrix.indices.astype(index), matrix.data
