"""Says in plain text what the planner knows and expects."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gsparse.matrices import features
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm import family_name
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.ops.spmm.features import LazySummary
from gsparse.ops.spmm.split import features as split_features
from gsparse.runtime.device import Hardware
from gsparse.tuning.model import Basis, Model, Table
from gsparse.tuning.planner import DEFAULT_PLANS, Planner, Strategy

WIDTH = 120
LISTED_FACTORS = 6


def explain(
    matrix: Csr,
    problem: Problem,
    hardware: Hardware,
    strategy: Strategy = "auto",
    *,
    deterministic: bool = False,
    model: Model | None = None,
) -> str:
    """The features, the first plans in their rank, and the terms behind each estimate."""
    planner = Planner(matrix, problem, hardware, strategy, deterministic, model)
    plans, timed = planner.shortlist, planner.default_plans
    shown = [(rank, plan) for rank, plan in enumerate(plans, 1) if rank <= DEFAULT_PLANS or plan in timed]
    ranking = [line for rank, plan in shown for line in _plan_lines(planner, rank, plan, plan in timed)]
    order = "in their family's own order" if planner.unrivalled else "ranked by the cost model"
    return "\n".join(
        [
            "Features of the pattern",
            *(
                _item(name, _described(section))
                for name, section in sorted(planner.summary.computed.items(), key=_order)
            ),
            "",
            "Features of the GPU" + (", which the emulator takes from an H100" if hardware.emulated else ""),
            _item(hardware.name, hardware_in_words(hardware)),
            "",
            f"{len(shown)} of {len(plans)} plans, {order}. Every time is an estimate; none is a measurement.",
            "An estimate is the sum of its costs, times its factors. The default effort starts with those marked *.",
            *ranking,
        ]
    )


def features_in_words(matrix: Csr, sections: Iterable[str]) -> str:
    return "\n".join(f"{name}: {_described(LazySummary(matrix)[name])}" for name in sections)


def _plan_lines(planner: Planner, rank: int, plan: Plan, timed: bool) -> Iterator[str]:
    terms, model = planner.terms(plan), planner.model.of_family(family_name(plan))
    basis = Basis(Table.of([plan], [terms]), model.scales)
    logs: dict[str, float] = {}
    for curve, correction in model.corrections(basis):
        name = f"{curve.trait} = {basis.traits[curve.trait][0]:.3g}" if len(curve.knots) > 1 else "strategy"
        logs[name] = logs.get(name, 0.0) + correction[0]
    ordered = sorted(logs.items(), key=lambda entry: -abs(entry[1]))
    factors = [f"x{np.exp(log):.2f} ({name})" for name, log in ordered[:LISTED_FACTORS]]
    factors.append(f"x{np.exp(sum(log for _, log in ordered[LISTED_FACTORS:])):.2f} (all others)")

    yield ""
    heading = f"{rank}.{'*' * timed} estimated {planner.estimates([plan])[0]:.2f} us: {plan}"
    yield textwrap.fill(heading, WIDTH, subsequent_indent="    ")
    yield _item("costs in us", ", ".join(f"{name} {cost[0]:.2f}" for name, cost in basis.costs.items()))
    yield _item("factors", ", ".join(factors))
    yield _item("traits", _described(terms.traits))


def _order(entry: tuple[str, Any]) -> tuple[bool, str]:
    return entry[0] != "size", entry[0]


def _described(section: Mapping[str, Any] | list) -> str:
    if isinstance(section, list):
        return split_features.describe_features(section)
    numbers = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value:d}" for name, value in section.items()
    )
    return features.describe_features(section) or ", ".join(numbers)


def hardware_in_words(hardware: Hardware) -> str:
    return (
        f"{hardware.multiprocessors} multiprocessors at {hardware.clock_mhz} MHz, each with "
        f"{hardware.resident_threads} threads, {hardware.registers} registers and "
        f"{hardware.shared_bytes // 2**10} KiB of shared memory; "
        f"{hardware.l2_bytes / 2**20:g} MiB of L2; {hardware.memory_bandwidth / 1e6:.2f} TB/s"
    )


def _item(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", WIDTH, initial_indent="  ", subsequent_indent="    ")
