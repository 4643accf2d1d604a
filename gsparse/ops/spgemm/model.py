"""Estimates the microseconds of a phase. `training.py` fits its weights; docs/spgemm.md explains its terms."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from gsparse.core.precision import Precision
from gsparse.ops.spgemm.features import Groups
from gsparse.ops.spgemm.launch import resident_blocks
from gsparse.ops.spgemm.plan import Bin
from gsparse.runtime.device import Hardware

WEIGHTS = Path(__file__).with_name("model.json")
LAUNCH_MICROSECONDS = 4
_FITTED_CLOCK_MHZ = 1980
_TAIL = 0.3  # the share of a bin's longest row that sticks out, since rows come in no order


def kind_of(served: Bin, fills: bool) -> str:
    """Bins of one kind share their weights."""
    return f"{'fill' if fills else 'count'} {served.accumulator}{' by rows' if served.lanes else ''}"


@cache
def weights() -> dict[str, np.ndarray]:
    """For each kind, two rows: what each term costs a multiprocessor, and how long it holds up a warp."""
    return {kind: np.array(each) for kind, each in json.loads(WEIGHTS.read_text()).items()}


def terms_of(served: Bin, row: Mapping[str, np.ndarray]) -> np.ndarray:
    """What all the warps of a team do for rows with these features, one line for each term."""
    warps, ways, products, entries = served.team / 32, row["ways"], row["products"], row["entries"]
    if served.accumulator == "merge":
        return warps * np.stack([np.ones_like(ways), entries, served.ways * entries, products])
    length, chunks = products / ways, np.ceil(ways / served.team)
    if served.lanes:
        batches = np.ceil(ways / warps * served.lanes / (32 * served.depth)) * np.minimum(warps, ways)
        rounds = np.maximum(row[f"rounds{served.lanes}"], batches * np.maximum(length / served.lanes, 1))
        steps = rounds * served.depth * np.maximum(warps / ways, 1)
    else:
        steps = products / 32 / (1 + length / 128)  # those that lie in short rows of B
    outputs = entries / 32
    sweep = outputs * np.log2(entries + 1) ** 2 / 64 if served.accumulator == "hash" else row["span"] / 1024
    if served.accumulator == "dense":
        sweep = sweep * served.copies
    collisions = products / 32 * np.minimum(served.team / served.copies / entries, 32)
    return np.stack([np.full_like(ways, warps), chunks * warps, products / 32, steps, collisions, sweep, outputs])


def teams_at_once(served: Bin, fills: bool, precision: Precision, hardware: Hardware) -> int:
    blocks = resident_blocks(served, fills, served.shared_bytes(precision.itemsize, fills), hardware)
    return blocks * served.threads // served.team


def row_costs(
    terms: np.ndarray, weights: np.ndarray, team: int | np.ndarray, teams: int | np.ndarray, hardware: Hardware
) -> tuple[np.ndarray, np.ndarray]:
    """What each row adds to a GPU that is full of such rows, and how long it takes alone."""
    issue, wait = weights @ terms * (_FITTED_CLOCK_MHZ / hardware.clock_mhz)
    latency = wait * 32 / team
    return np.hypot(issue, latency / teams) / hardware.multiprocessors, latency


def phase_microseconds(work: Sequence[np.ndarray], longest: Sequence[np.ndarray]) -> np.ndarray:
    """Of bins that run side by side, from the work of each and the latency of its longest row."""
    of_bins, latencies = np.asarray(work), np.asarray(longest)
    total = of_bins.sum(axis=0) + 1e-9
    tail = _TAIL * (of_bins * latencies).sum(axis=0) / total
    return (total**4 + latencies.max(axis=0) ** 4) ** 0.25 + tail + LAUNCH_MICROSECONDS * (of_bins > 0).sum(axis=0)


def microseconds_alone(served: Bin, fills: bool, groups: Groups, precision: Precision, hardware: Hardware) -> float:
    """Of a bin that takes all these rows."""
    terms, teams = terms_of(served, groups.mean), teams_at_once(served, fills, precision, hardware)
    work, latency = row_costs(terms, weights()[kind_of(served, fills)], served.team, teams, hardware)
    return float(phase_microseconds([work @ groups.rows], [latency.max()]))
