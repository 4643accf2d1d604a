"""A bench whose measurements are scripted, in place of a GPU's."""

import math
from dataclasses import replace
from types import SimpleNamespace

from gsparse.core.precision import FP32
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.bench import Measurement
from gsparse.ops.spmm.family import Problem
from gsparse.runtime.emulator import LIKE_H100
from tests.matrix_cases import with_row_lengths

H100 = replace(LIKE_H100, name="H100", emulated=False)
SKEWED = with_row_lengths([1 + 4000 // (1 + row * 37 % 3000) for row in range(3000)], 5000)
MATRIX, PROBLEM = to_csr(SKEWED, FP32), Problem(8)
WRONG = Measurement(False, math.inf, failure="the result is wrong")


class ScriptedBench:
    """Gives each plan its outcomes in turn: a time, WRONG or an exception. Plans without any take `others`."""

    def __init__(self, script=None, others=100.0, matrix=MATRIX, problem=PROBLEM):
        self.script, self.others, self.matrix, self.problem = script or {}, others, matrix, problem
        self.measured, self.limits, self.built = [], [], set()
        self.device = SimpleNamespace(emulated=False, hardware=H100, build=self.built.add)

    def measure_plan(self, plan, hopeless):
        outcomes = self.script.get(plan, [self.others(plan) if callable(self.others) else self.others])
        outcome = outcomes[min(self.measured.count(plan), len(outcomes) - 1)]
        self.measured.append(plan)
        self.limits.append(hopeless)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome if outcome is WRONG else Measurement(True, 0.5, outcome)

    def product(self, plan):
        return SimpleNamespace(nbytes=1)
