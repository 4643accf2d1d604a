"""Says in plain text what the planner knows and expects."""

import textwrap
from collections.abc import Iterator

import numpy as np

from gsparse.core.protocol import Plan, Workload
from gsparse.runtime.device import Hardware
from gsparse.tuning.model import Basis, Table
from gsparse.tuning.planner import DEFAULT_PLANS, Planner

WIDTH = 120
LISTED_FACTORS = 6


def explain(planner: Planner, workload: Workload | None = None) -> str:
    """Return the features, the first plans in their rank, and the terms behind each estimate.

    A workload that steers its own search gives its own account instead.
    """
    if workload and (text := workload.explanation()):
        return text
    plans, timed, hardware = planner.shortlist, planner.default_plans, planner.hardware
    shown = [(rank, plan) for rank, plan in enumerate(plans, 1) if rank <= DEFAULT_PLANS or plan in timed]
    ranking = [line for rank, plan in shown for line in _plan_lines(planner, f"{rank}.{'*' * (plan in timed)}", plan)]
    order = "in their family's own order" if planner.keeps_order else "ranked by the cost model"
    return "\n".join(
        [
            "Features of the pattern",
            *(_item(name, text) for name, text in planner.operation.describe().items()),
            "",
            "Features of the GPU" + (", which the emulator takes from an H100" if hardware.emulated else ""),
            _item(hardware.name, describe_hardware(hardware)),
            "",
            f"{len(shown)} of {len(plans)} plans, {order}. Every time is an estimate; none is a measurement.",
            "An estimate is the sum of its costs, times its factors. The default effort starts with those marked *.",
            *ranking,
        ]
    )


def describe_hardware(hardware: Hardware) -> str:
    return (
        f"{hardware.multiprocessors} multiprocessors at {hardware.clock_mhz} MHz, each with "
        f"{hardware.resident_threads} threads, {hardware.registers} registers and "
        f"{hardware.shared_bytes // 2**10} KiB of shared memory; "
        f"{hardware.l2_bytes / 2**20:g} MiB of L2; {hardware.memory_bandwidth / 1e6:.2f} TB/s"
    )


def _plan_lines(planner: Planner, label: str, plan: Plan) -> Iterator[str]:
    yield ""
    if not planner.terms(plan):
        yield textwrap.fill(f"{label} no estimate: {plan}", WIDTH, subsequent_indent="    ")
        return
    (row,) = planner.rows([plan])
    model = planner.model.of_family(row.family)
    basis = Basis(Table.of([row]), model.scales)
    logs: dict[str, float] = {}
    for curve, correction in model.corrections(basis):
        name = f"{curve.trait} = {basis.traits[curve.trait][0]:.3g}" if len(curve.knots) > 1 else "strategy"
        logs[name] = logs.get(name, 0.0) + correction[0]
    ordered = sorted(logs.items(), key=lambda entry: -abs(entry[1]))
    factors = [f"x{np.exp(log):.2f} ({name})" for name, log in ordered[:LISTED_FACTORS]]
    factors.append(f"x{np.exp(sum(log for _, log in ordered[LISTED_FACTORS:])):.2f} (all others)")
    traits = (
        f"{name} {value:{'.3g' if isinstance(value, float) else 'd'}}" for name, value in row.terms.traits.items()
    )

    heading = f"{label} estimated {planner.estimates([plan])[0]:.2f} us: {plan}"
    yield textwrap.fill(heading, WIDTH, subsequent_indent="    ")
    yield _item("costs in us", ", ".join(f"{name} {cost[0]:.2f}" for name, cost in basis.costs.items()))
    yield _item("factors", ", ".join(factors))
    yield _item("traits", ", ".join(traits))


def _item(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", WIDTH, initial_indent="  ", subsequent_indent="    ")
