"""Says in words what the planner sees in a product, and what it makes of that."""

import numpy as np

from gsparse.ops.spgemm.bench import SpgemmBench


def explain(bench: SpgemmBench) -> str:
    groups, planner = bench.groups, bench.planner
    lines = [f"{groups.rows.sum():,} rows have products."]
    if not len(groups.rows):
        return lines[0]
    for name, most in groups.most.items():
        lines.append(f"  {name}: mean {np.average(groups.mean[name], weights=groups.rows):,.1f}, most {most.max():,}")
    for title, phase in (("Counting", planner.counting), ("Filling", planner.filling)):
        choice = phase.best()
        lines.append(f"{title}, estimated at {phase.estimate(choice):,.0f} us:")
        lines += [f"  {each}" for each in phase.bins(choice)]
    lines += [f"Instead of both, estimated at {time_us:,.0f} us: {plan}" for time_us, plan in planner.panels()[:1]]
    return "\n".join(lines)
