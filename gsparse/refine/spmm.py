"""SpMM and SpMV as a subject of refinement."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from gsparse.core.errors import PlanError
from gsparse.core.protocol import Call
from gsparse.core.xp import Array, to_host
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.activations.plan import NAME as ACTIVATIONS
from gsparse.ops.spmm.boxes.bundles import LOCALITY, lengths_section
from gsparse.ops.spmm.family import Encoding, Plan, Problem
from gsparse.ops.spmm.notation import plan_from
from gsparse.ops.spmm.operation import Spmm as SpmmOperation
from gsparse.ops.spmm.program import Operands
from gsparse.ops.spmm.verification import IntegerValues, check_of
from gsparse.refine import kept
from gsparse.refine.arena import POISON, Arena, Role
from gsparse.refine.plan import candidate_of
from gsparse.refine.rewriting import Candidate
from gsparse.refine.subject import OUTPUT, Values
from gsparse.runtime.device import Device, Hardware
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options, Planner, Strategy
from gsparse.tuning.search import choose

RULES = """\
The product is C = A B, with B and C dense. Your kernel serves only this pattern and these sizes and strides of B and C,
both aligned to 256 bytes, with alpha = 1, beta = 0 and no bias. It must leave the counters at zero.
A plan may also be spelt out, such as {"plan": {"thread": "nonzeros(8) BITMAP", "warp": "SEGMENT", "load": 4}}:
- block, warp, thread: a partition (rows(r), runs(c), nonzeros(z), balanced(z), merge_path(w)) and/or a reduction
  (TOTAL within one row, BITMAP over several, SEGMENT to join what BITMAP leaves open)
- lanes, vector, vectors, block_size, load, bundle: powers of two; sort: "length" and/or "shared columns"
- interleave, narrow, relative, arithmetic, atomics: true or false; stream: "A" and/or "C"
- parts: a list of mappings with levels of their own, each but the last with "longest": its rows' most nonzeros"""


def case_of(bench: Bench, strategy: Strategy, effort: str) -> tuple["Spmm", Candidate]:
    """The subject, and what `compile` would run. So the incumbent gets dependent launch."""
    device, problem = bench.device, dataclasses.replace(bench.operation.problem, dependent_launch=True)
    with device.active():
        subject = Spmm(bench.operation.matrix, problem, device.hardware, strategy, effort)
        return subject, candidate_of(
            choose(bench.operation.with_problem(problem), device, Options(strategy, effort), kept).plan
        )


class Spmm:
    rules = RULES

    def __init__(self, matrix: Csr, problem: Problem, hardware: Hardware, strategy: Strategy, effort: str) -> None:
        if (
            matrix.scales
            or matrix.nnz == 0
            or Planner(SpmmOperation(matrix, problem), hardware, Options(strategy)).name == ACTIVATIONS
        ):
            raise PlanError("refinement serves neither quantised weights, sparse activations nor an empty matrix")
        self.precision, self.problem, self.hardware, self._strategy = matrix.precision, problem, hardware, strategy
        self.pattern = matrix.with_values(self.precision.pack(matrix.xp.ones(matrix.nnz))).moved_to(np)
        self.key = kept.key_of_search(self._planner(), effort)

    def features(self) -> str:
        (rows, cols), problem = self.pattern.shape, self.problem
        sections = SpmmOperation(self.pattern, problem).describe([lengths_section(1, False), LOCALITY])
        return (
            f"A is {rows} x {cols}, with {self.pattern.nnz} nonzeros in {self.precision}. "
            f"B and C have {problem.columns} column(s), and are contiguous and {problem.layout}-major.\n"
            + "\n".join(f"{name}: {text}" for name, text in sections.items())
        )

    def other_plans(self) -> list[Plan]:
        return self._planner().default_plans

    def plan_from(self, words: dict[str, Any]) -> Plan:
        if self._strategy != "auto":
            raise PlanError("the user chose the strategy, so only a plan from the list may be picked")
        plan = plan_from(words, self.problem, self.precision)
        if SpmmOperation.family_of(plan).name == ACTIVATIONS:
            raise PlanError("a plan that drops activations computes another product")
        if objection := plan.unsupported(self.pattern, self.hardware):
            raise PlanError(f"the plan cannot serve this matrix: {objection}")
        return plan

    def plan_as_data(self, plan: Plan) -> Any:
        return SpmmOperation.plan_to_data(plan)

    def rig(self, device: Device) -> "SpmmRig":
        return SpmmRig(self.pattern, self.problem, device)

    def _planner(self) -> Planner:
        return Planner(SpmmOperation(self.pattern, self.problem), self.hardware, Options(self._strategy))


class SpmmRig:
    def __init__(self, pattern: Csr, problem: Problem, device: Device) -> None:
        self._pattern, self._problem, self._xp = pattern, problem, device.xp
        self._order: Any = "C" if problem.layout == "row" else "F"
        self._encoders: dict[Plan, Callable[[Array], Encoding]] = {}
        self._encodings: dict[Plan, Encoding] = {}
        rows, cols = pattern.shape
        self.sizes = pattern.nnz, cols * problem.columns
        self.arena = Arena(device)
        self.arena.put(OUTPUT, np.zeros(rows * problem.columns, pattern.precision.storage), Role.WRITTEN)

    def bind(self, plan: Plan, values: Values, device: Device) -> Call:
        arena, (rows, cols), problem = self.arena, self._pattern.shape, self._problem
        if plan not in self._encoders:  # on the device, as the library's is
            self._encoders[plan] = plan.encoder(self._pattern.moved_to(self._xp))
        mark = "'" * list(self._encoders).index(plan)  # a second plan has memory of its own
        a, scratch, counters = f"A{mark}", f"scratch{mark}", f"counters{mark}"

        encoding = self._encoders[plan](self._xp.asarray(values.a))
        encoding = dataclasses.replace(encoding, data=arena.put(a, to_host(encoding.data), Role.KEPT))
        self._encodings[plan] = encoding
        arena.put("B", values.b, Role.KEPT)
        program = plan.program(
            encoding, problem.view(cols), problem.view(rows), device.hardware, problem.dependent_launch
        ).load(device)
        if scratch not in arena or len(arena[scratch]) != program.scratch.nbytes:
            arena.put(scratch, np.full(program.scratch.nbytes, POISON, np.uint8), Role.WRITTEN)
        arena.put(counters, np.zeros(program.scratch.counters, np.uint32), Role.KEPT)
        working = map(arena.address, (scratch, counters)) if any(program.scratch) else (0, 0)
        operands = Operands(arena.address("B"), arena.address(OUTPUT), 0, *working, 1.0, 0.0)  # type: ignore[call-arg]

        def call(stream: int) -> None:
            for step in program.steps:
                step(operands, stream)

        return call

    def integers(self, seed: int) -> Values:
        integers = IntegerValues(self._pattern, seed)
        return Values(integers.values, integers.check(self._problem.columns).b.ravel(self._order))

    def reference(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        b = values.b.reshape((-1, self._problem.columns), order=self._order)
        check = check_of(self._pattern.with_values(values.a), b)
        return check.expected.ravel(self._order), np.ravel(check.bound, self._order)  # type: ignore[arg-type]

    def position(self, index: int) -> str:
        row, column = np.unravel_index(index, (self._pattern.shape[0], self._problem.columns), self._order)
        return f"row {row} (of {self._pattern.row_lengths[row]} nonzeros), column {column}"

    def confines_nan(self, plan: Plan) -> bool:
        return SpmmOperation.family_of(plan).name == "boxes"

    def layout(self, plan: Plan) -> str:
        encoding = self._encodings[plan]
        fields = {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}
        sizes = [f"{name}={value!r}" for name, value in fields.items() if isinstance(value, int | str | tuple)]
        return (
            f"The plan's fields: {json.dumps(SpmmOperation.plan_to_data(plan)['fields'], default=int)}\n"
            f"A is one buffer of {encoding.data.nbytes} bytes, which the kernel's structs describe: {', '.join(sizes)}"
        )

    def least_bytes(self, plan: Plan) -> int:
        pattern = self._pattern
        as_csr = pattern.indices.nbytes + pattern.values.nbytes + 4 * pattern.shape[0]  # padding is no achievement
        return min(self._encodings[plan].data.nbytes, as_csr) + len(self.arena["B"]) + len(self.arena[OUTPUT])
