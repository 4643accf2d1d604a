"""Decides which plans a search times: it gathers the families' proposals, and ranks them by the cost model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from gsparse.core.errors import InputError, PlanError
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm import FAMILIES, family_name, family_of, sources_of_plan
from gsparse.ops.spmm.family import Family, Plan, Problem, Terms
from gsparse.ops.spmm.features import LazySummary
from gsparse.runtime.device import Hardware
from gsparse.tuning.hedging import hedged
from gsparse.tuning.model import Model, shipped, terms_of

EFFORTS = ("none", "default", "full")  # in rising order
SAMPLE = "sample"  # a private effort, which gathers varied plans to train the model on
Strategy = str | Mapping[str, Any] | Plan  # a name, a plan in the words of docs/plans.md, or a plan

DEFAULT_PLANS, DEFAULT_CLIMB = 8, 4
FULL_RANKED, FULL_FIRST_WAVE, FULL_PLANS, FULL_CLIMB = 24, 80, 104, 12
SAMPLE_RANKED, SAMPLE_LANDMARKS, SAMPLE_PLANS = 4, 2, 20
LARGE_ENCODING, MOST_BYTES_PER_ENTRY = 2**28, 4096  # Formats that store zeros may not exceed both.


def check_effort(effort: object, known: Sequence[str] = EFFORTS) -> None:
    if not isinstance(effort, str) or effort not in known:
        raise InputError(f"unknown effort {effort!r}; choose from {', '.join(EFFORTS)}")


class Planner:
    """Plans for one matrix, problem and GPU. It computes nothing until asked, and no features for a single plan."""

    def __init__(
        self,
        matrix: Csr,
        problem: Problem,
        hardware: Hardware,
        strategy: Strategy = "auto",
        deterministic: bool = False,
        model: Model | None = None,
    ) -> None:
        if isinstance(strategy, Mapping):
            from gsparse.ops.spmm.boxes.notation import plan_from

            strategy = plan_from(strategy, problem, matrix.precision)
        self.matrix, self.problem, self.hardware = matrix, problem, hardware
        self.strategy: str | Plan = strategy
        self.deterministic, self.model, self.summary = deterministic, model or shipped(), LazySummary(matrix)
        self._terms: dict[Plan, Terms] = {}

    @property
    def name(self) -> str:
        return self.strategy if isinstance(self.strategy, str) else self.strategy.name

    def objection(self, plan: Plan) -> str | None:
        if self.deterministic and not plan.deterministic:
            return "it adds with atomics, whose order varies, and deterministic plans were asked for"
        if self.matrix.scales and family_name(plan) != "tiles":
            return "only tile_bitmap and tile_2_4 hold quantised weights"
        return plan.objection(self.matrix, self.hardware) or self._objection_to_size(plan)

    def terms(self, plan: Plan) -> Terms:
        if plan not in self._terms:
            self._terms[plan] = terms_of(self.summary, plan, self.problem, self.matrix.precision, self.hardware)
        return self._terms[plan]

    def estimates(self, plans: Sequence[Plan]) -> np.ndarray:
        return self.model.estimates(plans, [self.terms(plan) for plan in plans])

    @cached_property
    def unrivalled(self) -> bool:
        """Whether the one family that matters ranks its own plans."""
        return len(self._contenders) == 1 and self._contenders[0].ranks_itself

    @cached_property
    def shortlist(self) -> list[Plan]:
        """The legal plans worth timing, the likeliest winner first."""
        proposed = self._proposals(self._contenders)
        legal = self._legal(proposed)
        if not legal:
            reason = self.objection(proposed[0]) if proposed else "it has no plan for it"
            raise PlanError(f"{self.name} cannot serve this matrix: {reason}")
        if self.matrix.nnz == 0:
            return legal[:1]
        if self.unrivalled or len(legal) == 1:
            return legal
        return self._ranked(legal) or legal[:1]

    @cached_property
    def default_plans(self) -> list[Plan]:
        return self.shortlist if self.unrivalled else self._hedged(DEFAULT_PLANS)

    def first_wave(self, effort: str) -> list[Plan]:
        """The plans that a search times before it knows any time."""
        check_effort(effort, (*EFFORTS, SAMPLE))
        if effort == "none" or self.hardware.emulated or self.matrix.nnz == 0:
            return self.shortlist[:1]
        if effort == "default":
            return self.default_plans
        landmarks = self._legal(self._landmarks())
        others = [family for family in self._families if family not in self._contenders]
        pool = self.shortlist + (self._ranked(self._legal(self._proposals(others))) if others else [])
        if effort == SAMPLE:
            chosen = self._hedged(SAMPLE_RANKED) + self._drawn(landmarks)[:SAMPLE_LANDMARKS]
            return _first(SAMPLE_PLANS, chosen, self._drawn(pool))
        chosen = _first(None, self.default_plans, self.shortlist[:FULL_RANKED], landmarks)
        return _first(max(FULL_FIRST_WAVE, len(chosen)), chosen, self._drawn(pool))

    def next_wave(self, effort: str, fastest_first: Sequence[Plan], tried: Collection[Plan]) -> list[Plan]:
        """A search climbs on, to the likeliest neighbours of its best plans.

        Compiling a wave takes longer than timing it, so the last one keeps to kernels that the search already has.
        """
        if effort == "default" and not self.unrivalled and len(tried) == len(self.default_plans):
            return _first(DEFAULT_CLIMB, self._climb(fastest_first, tried, compiling=False))
        missing = FULL_PLANS - len(fastest_first)
        if effort != "full" or missing <= 0 or len(tried) >= 2 * FULL_PLANS:
            return []
        climbs = (self._climb(fastest_first, tried, compiling) for compiling in (missing > FULL_CLIMB, True))
        return _first(min(missing, FULL_CLIMB), *climbs, (plan for plan in self.shortlist if plan not in tried))

    def sources(self, plan: Plan) -> list[str]:
        return sources_of_plan(plan, self.matrix, self.problem, self.hardware)

    def neighbours(self, plan: Plan) -> list[Plan]:
        around = FAMILIES[family_name(plan)].around(plan, self.matrix, self.problem, self.hardware)
        return self._legal(each for each in around if self.strategy in ("auto", each.name))

    @cached_property
    def _families(self) -> list[Family]:
        if not isinstance(self.strategy, str):
            return []
        if self.strategy != "auto":
            return [family_of(self.strategy)]
        return [FAMILIES["tiles"]] if self.matrix.scales else list(FAMILIES.values())

    @cached_property
    def _contenders(self) -> list[Family]:
        """The families, less those after one that is all but sure to win."""
        for count, family in enumerate(self._families[:-1], 1):
            if family.dominates(self.matrix, self.problem, self.hardware):
                return self._families[:count]
        return self._families

    def _objection_to_size(self, plan: Plan) -> str | None:
        """Two families take memory for a matrix's whole area, which a few entries can make huge."""
        name, nnz = family_name(plan), self.matrix.nnz
        nbytes = FAMILIES[name].least_bytes(plan, self.matrix) if name in ("tiles", "activations") else 0
        if nbytes > max(LARGE_ENCODING, MOST_BYTES_PER_ENTRY * nnz):
            return (
                f"it is too sparse for this format, which would take {nbytes:,} bytes for {nnz:,} entries; "
                f"past {LARGE_ENCODING >> 20} MiB, the limit is {MOST_BYTES_PER_ENTRY} bytes for each entry"
            )
        return None

    def _proposals(self, families: list[Family]) -> list[Plan]:
        if not isinstance(self.strategy, str):
            return [self.strategy]
        arguments = self.matrix, self.problem, self.hardware, self.strategy
        return [plan for family in families for plan in family.shortlist(*arguments)]

    def _landmarks(self) -> list[Plan]:
        plans = (
            plan for family in self._families for plan in family.landmarks(self.matrix, self.problem, self.hardware)
        )
        return [plan for plan in plans if self.strategy in ("auto", plan.name)]

    def _legal(self, plans: Iterable[Plan]) -> list[Plan]:
        return [plan for plan in dict.fromkeys(plans) if self.objection(plan) is None]

    def _ranked(self, plans: list[Plan]) -> list[Plan]:
        """Those that fit the GPU, by their estimates."""
        fitting = [plan for plan in plans if self.terms(plan).misfit is None]
        return [fitting[index] for index in np.argsort(self.estimates(fitting), kind="stable")]

    def _climb(self, starts: Sequence[Plan], tried: Collection[Plan], compiling: bool) -> Iterator[Plan]:
        compiled = set() if compiling else {source for plan in tried for source in self.sources(plan)}
        for start in starts:
            untried = [plan for plan in self.neighbours(start) if plan not in tried]
            yield from self._ranked([plan for plan in untried if compiling or compiled.issuperset(self.sources(plan))])

    def _hedged(self, count: int) -> list[Plan]:
        plans = self.shortlist
        if len(plans) <= count:
            return plans
        traits = [self.terms(plan).traits for plan in plans]
        return [plans[index] for index in hedged(self.estimates(plans), traits, list(map(family_name, plans)), count)]

    def _drawn(self, plans: list[Plan]) -> list[Plan]:
        """In an order that is random but the same each time, in which the families take turns."""
        generator = np.random.default_rng([*self.matrix.shape, self.matrix.nnz, self.problem.columns])
        by_family: dict[str, list[Plan]] = {}
        for index in generator.permutation(len(plans)):
            by_family.setdefault(family_name(plans[index]), []).append(plans[index])
        return [plan for turn in zip_longest(*by_family.values()) for plan in turn if plan]


def _first(count: int | None, *sources: Iterable[Plan]) -> list[Plan]:
    """The first distinct plans. It reads no further than it must."""
    plans: dict[Plan, None] = {}
    for plan in chain(*sources):
        plans[plan] = None
        if len(plans) == count:
            break
    return list(plans)
