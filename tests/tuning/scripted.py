"""An SpMM whose results and times are scripted, on a device that runs nothing."""

from contextlib import nullcontext
from dataclasses import replace

from gsparse.core.precision import FP32
from gsparse.core.protocol import Inputs, Workload, WrongResultError
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.runtime.emulator import LIKE_H100
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options
from gsparse.tuning.search import choose, tune
from tests.matrix_cases import with_row_lengths

H100 = replace(LIKE_H100, name="H100", emulated=False)
SKEWED = with_row_lengths([1 + 4000 // (1 + row * 37 % 3000) for row in range(3000)], 5000)
MATRIX, PROBLEM = to_csr(SKEWED, FP32), Problem(8)
WRONG = "the result is wrong"


class Scripted(Spmm):
    """Gives each plan its outcomes in turn: a time, WRONG or an exception. Plans without any take `others`."""

    def __init__(self, script=None, others=100.0, matrix=MATRIX, problem=PROBLEM, nbytes=lambda plan: 1, dense_us=None):
        super().__init__(matrix, problem)
        self.script, self.others, self.nbytes, self.dense_us = script or {}, others, nbytes, dense_us
        self.measured, self.cutoffs, self.built = [], [], set()
        self.device = ScriptedDevice(self.built)

    def workload(self, device):
        return ScriptedWorkload(self, device)

    def check_kernels(self, plan, device):
        """Pass every kernel, since the device runs none."""

    def tune(self, strategy="auto", watch=None, remembered=True, **options):
        return tune(Bench(self.workload(self.device)), Options(strategy, **options), watch, remembered)

    def choose(self, strategy="auto", device=None, **options):
        return choose(self, device or self.device, Options(strategy, **options))


class ScriptedDevice:
    emulated, hardware, active = False, H100, nullcontext

    def __init__(self, built):
        self.build = built.add

    def current_stream(self):
        return 0


class ScriptedWorkload(Workload, Inputs):
    args = ()

    def prepare(self, plan):
        operation = self.operation
        others = operation.others(plan) if callable(operation.others) else operation.others
        outcomes = operation.script.get(plan, [others])
        outcome = outcomes[min(operation.measured.count(plan), len(outcomes) - 1)]
        operation.measured.append(plan)
        if isinstance(outcome, Exception):
            raise outcome
        return ScriptedRunner(plan.name, operation.nbytes(plan), outcome, operation.cutoffs)

    def baseline(self, name):
        return [ScriptedRunner(name, 0, self.operation.dense_us, [])] if self.operation.dense_us else []

    def inputs(self, runner):
        return self

    def error(self, result):
        if result is WRONG:
            raise WrongResultError(WRONG)
        return 0.5


class ScriptedRunner:
    def __init__(self, name, nbytes, outcome, cutoffs):
        self.name, self.nbytes, self._outcome, self._cutoffs = name, nbytes, outcome, cutoffs

    def bind(self):
        return self

    def __call__(self, stream):
        return self._outcome

    def time_us(self, cutoff):
        self._cutoffs.append(cutoff)
        return self._outcome
