"""Finds what a call launches by running a plan's program on a device that only takes notes. It knows no family."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gsparse.core.errors import PlanError
from gsparse.core.launch import LaunchConfig
from gsparse.ops.spmm.family import Encoding, Plan, Problem
from gsparse.ops.spmm.program import Operands
from gsparse.runtime.device import Device, Launcher, address_of
from gsparse.runtime.memory import ScratchSize

PLAIN = Operands(b=0, c=0, bias=0, scratch=0, counters=0, alpha=1.0, beta=0.0)
GENERAL = Operands(b=16, c=32, bias=48, scratch=256, counters=512, alpha=2.0, beta=3.0)


class Word(NamedTuple):
    """Eight bytes of a kernel's parameter."""

    value: int
    in_matrix: bool  # a pointer, and `value` is its distance from the start of the encoded matrix


@dataclass(frozen=True)
class Launch:
    source: str
    shape: LaunchConfig
    words: list[Word]  # `struct Params` after its operands


@dataclass(frozen=True)
class Recording:
    launches: list[Launch]
    need: ScratchSize


def record(plan: Plan, encoding: Encoding, problem: Problem, device: Device) -> Recording:
    """Notes the call twice, with the matrix at two addresses. The words that move with it are the pointers."""
    moved = replace(encoding, data=encoding.data.copy())
    here, there = _Recorder(plan, encoding, problem, device, PLAIN), _Recorder(plan, moved, problem, device, GENERAL)
    if [each[:2] for each in here.launches] != [each[:2] for each in there.launches]:
        raise PlanError(f"{plan} cannot be exported: its kernel does not serve every alpha, beta and bias")
    start, distance = address_of(encoding.data), address_of(moved.data) - address_of(encoding.data)

    def word(first: int, second: int) -> Word:
        if first == second:
            return Word(first, False)
        if second - first != distance:
            raise PlanError(f"{plan} cannot be exported: its kernel needs memory beside the encoded matrix")
        return Word(first - start, True)

    launches = [
        Launch(source, shape, list(map(word, first, second)))
        for (source, shape, first), (_, _, second) in zip(here.launches, there.launches, strict=True)
    ]
    return Recording(launches, here.need)


class _Recorder:
    """A Device, for as long as one call takes."""

    def __init__(self, plan: Plan, encoding: Encoding, problem: Problem, device: Device, call: Operands) -> None:
        self.hardware, self.xp, self.emulated = device.hardware, device.xp, device.emulated
        self._plan, self._operand_bytes = plan, 40 + 2 * encoding.precision.accumulator.itemsize
        self.launches: list[tuple[str, LaunchConfig, list[int]]] = []
        b, c = map(problem.view, encoding.shape[::-1])
        program = plan.program(encoding, b, c, self.hardware, problem.dependent_launch).load(self)
        self.need = program.scratch
        for step in program.steps:
            step(call, 0)

    def active(self) -> AbstractContextManager[None]:
        """A step asks for this only to call a library."""
        raise PlanError(f"{self._plan} cannot be exported: at this width it calls cuBLAS; give fewer columns")

    def build(self, source: str) -> None:
        """The exported Makefile compiles it."""

    def launcher(self, source: str, shape: LaunchConfig) -> Launcher:
        def note(parameter: bytes, stream: int) -> None:
            self.launches.append((source, shape, np.frombuffer(parameter, "<u8", offset=self._operand_bytes).tolist()))

        return note
