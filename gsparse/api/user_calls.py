"""Each operation as its users call it, so that the workflow can time the public functions without naming them."""

import math
from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

from gsparse.api.compiling import compile
from gsparse.api.operator import Operator
from gsparse.api.prepared import prepare
from gsparse.api.spgemm import multiply, spgemm
from gsparse.core.errors import InputError
from gsparse.core.protocol import Call, Measurement, Operation, Runner, Workload, WrongResultError
from gsparse.core.xp import to_host
from gsparse.ops.spgemm.operation import Spgemm
from gsparse.ops.spgemm.workload import SpgemmWorkload
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.verification import Comparison, random_check
from gsparse.runtime.arrays import library_on
from gsparse.runtime.devices import open_device


class FirstCall(NamedTuple):
    """The call with which a user starts, and which has to tune and compile."""

    run: Callable[[], Any]
    report: Callable[[Any], tuple[Measurement, dict[str, Any]]]  # It verifies a result, and gives its row's cells.


@singledispatch
def user_runner(workload: Workload, plan: Any, device: str) -> Runner | None:
    """Return a runner that goes through the public function, if the operation's clock would see the difference."""
    return None


@singledispatch
def first_call(operation: Operation, device: str) -> FirstCall:
    """Return the operation's public call. Making it loads none of gsparse's kernels."""
    raise InputError(f"{operation.name} has no public function whose first call could be timed")


@user_runner.register
def _public_spgemm(workload: SpgemmWorkload, plan: Any, device: str) -> Runner:
    A, B = _matrices_of(workload)
    if not workload.operation.problem.repeated:
        return _BoundRunner(plan.name, lambda stream: multiply(A, B, device, plan))
    again, a_values, b_values = prepare(A, B, device, plan), A.data, B.data
    c = again(a_values, b_values)
    c.data.fill(math.nan)
    return _BoundRunner(plan.name, lambda stream: again(a_values, b_values, out=c))


@first_call.register
def _first_spgemm(operation: Spgemm, device: str) -> FirstCall:
    workload = operation.workload(open_device(device))
    A, B = _matrices_of(workload)

    def report(c: Any) -> tuple[Measurement, dict[str, Any]]:
        try:
            with workload.device.active():
                measurement = Measurement.of_error(workload.inputs(None).error(c))
        except WrongResultError as fault:
            measurement = Measurement.failed(fault)
        return measurement, workload.result_columns()

    return FirstCall(lambda: spgemm(A, B, device=device), report)


@first_call.register
def _first_spmm(operation: Spmm, device: str) -> FirstCall:
    matrix, precision, columns = operation.matrix, operation.precision, operation.problem.columns
    given, opened = matrix.to_scipy(), open_device(device)

    def report(operator: Operator) -> tuple[Measurement, dict[str, Any]]:
        with opened.active():
            comparison = Comparison(random_check(matrix.moved_to(opened.xp), columns, seed=4), "row", opened)
            product = operator @ to_host(comparison.check.b).view(precision.dtype)
            comparison.c[...] = opened.xp.asarray(product.view(precision.storage))
            measurement = Measurement.of_error(comparison.error())
        return measurement, {"strategy": operator.plan.name, "plan": str(operator.plan), "bytes": int(operator.nbytes)}

    return FirstCall(lambda: compile(given, columns=columns, precision=precision.name, device=device), report)


def _matrices_of(workload: SpgemmWorkload) -> tuple[Any, Any]:
    """Return A and B as the CSR matrices of SciPy or CuPy."""
    library = library_on(workload.device)
    with workload.device.active():
        A = library.pack_csr(workload.a, True)
        return A, A if workload.b is workload.a else library.pack_csr(workload.b, True)


class _BoundRunner(Runner):
    """A call that holds the workload's arguments already."""

    name, nbytes = "", 0

    def __init__(self, name: str, call: Call) -> None:
        self.name, self._call = name, call

    def bind(self, *args: Any) -> Call:
        return self._call
