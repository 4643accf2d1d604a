"""A plan with a model's kernels. They serve only the very call that was judged, and its own kernels all others."""

from dataclasses import dataclass
from typing import Any, cast

from gsparse.core.launch import Launch
from gsparse.core.precision import Precision
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.program import Branch, Operands, Program
from gsparse.refine.rewriting import Candidate, Rewrite, digest_of, name_of_launch
from gsparse.runtime.device import Hardware, View
from gsparse.runtime.memory import ScratchSize

ALIGNMENT = 256  # of the judge's arrays, and of whole arrays of CuPy and torch


@dataclass(frozen=True)
class RefinedPlan:
    base: Plan
    rewrites: tuple[Rewrite, ...]
    problem: Problem
    scope: str  # names the pattern, precision, GPU and release for which it was judged

    deterministic = False  # no test could show that it is

    def __str__(self) -> str:
        return str(Candidate(self.base, self.rewrites))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "base"), name)

    def source(self, shape: tuple[int, int], precision: Precision, b: View, c: View, hardware: Hardware) -> str:
        own = self.base.source(shape, precision, b, c, hardware)
        rewritten = [each.source for each in self.rewrites if each.replaces.startswith(digest_of(own))]
        return rewritten[0] if rewritten and self._was_judged(b, c) else own

    def program(self, encoding: Any, b: View, c: View, hardware: Hardware, dependent_launch: bool) -> Program:
        own = self.base.program(encoding, b, c, hardware, dependent_launch)
        if not self._was_judged(b, c):
            return own
        judged = self.base.program(encoding, *map(self.problem.view, (b.rows, c.rows)), hardware, dependent_launch)
        rewrites, steps = {each.replaces: each for each in self.rewrites}, []
        for step in judged.steps:
            new = isinstance(step, Launch) and rewrites.get(name_of_launch(step.source, step.config))
            steps.append(step._replace(source=new.source, config=new.shape) if new else step)

        def is_plain(call: Operands) -> bool:
            return call.alpha == 1 and not (call.beta or call.bias or (call.b | call.c) % ALIGNMENT)

        return Program(
            [Branch(is_plain, steps, own.steps)], ScratchSize(*map(max, own.scratch, judged.scratch)), own.beta_bytes
        )

    def _was_judged(self, b: View, c: View) -> bool:
        return all(_extent(view) == _extent(self.problem.view(view.rows)) for view in (b, c))


def refined_plan(candidate: Candidate, problem: Problem, scope: str) -> Plan:
    return cast(Plan, RefinedPlan(*candidate, problem, scope)) if candidate.rewrites else candidate.plan


def candidate_of(plan: Plan) -> Candidate:
    return Candidate(plan.base, plan.rewrites) if isinstance(plan, RefinedPlan) else Candidate(plan)


def _extent(view: View) -> tuple[int, int, int]:
    """A stride along one element means nothing."""
    return view.columns, view.row_stride * (view.rows > 1), view.column_stride * (view.columns > 1)
