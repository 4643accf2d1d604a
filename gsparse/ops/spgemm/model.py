"""SpGEMM's cost model: the features of a product's rows, and from them the microseconds of a phase.

The weights in model.json are fitted to measured times.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.xp import Array, counts_to_offsets, namespace, to_host
from gsparse.ops.spgemm.launch import resident_blocks
from gsparse.ops.spgemm.phases import Analysis
from gsparse.ops.spgemm.plan import LANES, Bin
from gsparse.runtime.device import Hardware

# Limits are powers of two from these up, or else take in all rows.
MIN_LIMITS = {"ways": 4, "products": 32, "entries": 16, "span": 256}
_MAX_MERGED_WAYS = 16

WEIGHTS = Path(__file__).with_name("model.json")
LAUNCH_MICROSECONDS = 4
_FITTED_CLOCK_MHZ = 1980
_TAIL = 0.3  # This share of a bin's longest row sticks out, since rows come in no order.


@dataclass(frozen=True)
class Groups:
    """Groups of rows so alike that any plan sends a whole group to one bin. Rows without products are in none."""

    rows: np.ndarray  # Each group has this many.
    mean: dict[str, np.ndarray]  # It covers ways, products, entries, span, and the rounds of each walk by rows.
    maximum: dict[str, np.ndarray]  # It covers ways, products, entries and span.

    def where(self, chosen: np.ndarray) -> "Groups":
        mean, maximum = ({name: each[chosen] for name, each in of.items()} for of in (self.mean, self.maximum))
        return Groups(self.rows[chosen], mean, maximum)

    def while_counting(self) -> "Groups":
        """Return the groups as counting sees them: entries are only bounded, and copies of a row of B drop out."""
        mean, maximum = (of | {"entries": np.minimum(of["products"], of["span"])} for of in (self.mean, self.maximum))
        return Groups(self.rows, mean, maximum).where(self.maximum["ways"] > 1)


def row_features(analysis: Analysis) -> dict[str, np.ndarray]:
    """Return the features of every row, from a binned analysis in NumPy or CuPy arrays."""
    records = to_host(analysis.workspace[: 4 * analysis.a.shape[0]]).reshape(-1, 4)
    a, b = analysis.a, analysis.b
    products, _, span, entries = records.T
    lengths = namespace(b.offsets).diff(b.offsets)[a.columns]
    rounds = {f"rounds{lanes}": _rounds(lengths, a.offsets, lanes) for lanes in LANES}
    return {"ways": np.diff(to_host(a.offsets)), "products": products, "entries": entries, "span": span} | rounds


def group_rows(features: dict[str, np.ndarray]) -> tuple[Groups, np.ndarray]:
    """Return the groups, and the number of each row's group, which is -1 for a row without products."""
    present = features["products"] > 0
    features = {name: each[present] for name, each in features.items()}
    keys = (features["ways"] > 1).astype(np.int64)
    for name, least in MIN_LIMITS.items():
        cap = 2 * _MAX_MERGED_WAYS if name == "ways" else None
        keys = 32 * keys + np.frexp(features[name].clip(least, cap) - 1)[1]
    _, group, rows = np.unique(keys, return_inverse=True, return_counts=True)
    maximum = {name: np.zeros(len(rows), features[name].dtype) for name in MIN_LIMITS}
    for name, greatest in maximum.items():
        np.maximum.at(greatest, group, features[name])
    of_row = np.full(len(present), -1)
    of_row[present] = group
    return Groups(rows, {name: np.bincount(group, each) / rows for name, each in features.items()}, maximum), of_row


def _rounds(lengths: Array, offsets: Array, lanes: int) -> np.ndarray:
    """Estimate the loads of each row's walk. Rows of B go side by side, until the longest of them ends."""
    xp, together = namespace(lengths), 32 // lanes * Bin("dense", 32, lanes=lanes).depth
    padded = xp.zeros((len(lengths) // together + 1) * together, lengths.dtype)
    padded[: len(lengths)] = lengths
    of_batch = (padded.reshape(-1, together).max(axis=1) + (lanes - 1)) // lanes
    before = counts_to_offsets(of_batch)[offsets // together] * together + of_batch[offsets // together] * (
        offsets % together
    )
    return np.diff(to_host(before)) / together


def kind_of(served: Bin, fills: bool) -> str:
    """Return the name under which bins of this kind share their weights."""
    return f"{'fill' if fills else 'count'} {served.accumulator}{' by rows' if served.lanes else ''}"


@cache
def weights() -> dict[str, np.ndarray]:
    """Return two rows for each kind: what each term costs a multiprocessor, and how long it holds up a warp."""
    return {kind: np.array(each) for kind, each in json.loads(WEIGHTS.read_text()).items()}


def terms_of(served: Bin, row: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the work of all the warps of a team on rows with these features, with one line for each term."""
    warps, ways, products, entries = served.team / 32, row["ways"], row["products"], row["entries"]
    if served.accumulator == "merge":
        return warps * np.stack([np.ones_like(ways), entries, served.ways * entries, products])
    length, chunks = products / ways, np.ceil(ways / served.team)
    if served.lanes:
        batches = np.ceil(ways / warps * served.lanes / (32 * served.depth)) * np.minimum(warps, ways)
        rounds = np.maximum(row[f"rounds{served.lanes}"], batches * np.maximum(length / served.lanes, 1))
        steps = rounds * served.depth * np.maximum(warps / ways, 1)
    else:
        steps = products / 32 / (1 + length / 128)  # Only products in short rows of B take steps.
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
    """Return the time that each row adds to a GPU that is full of such rows, and the time that it takes alone."""
    issue, wait = weights @ terms * (_FITTED_CLOCK_MHZ / hardware.clock_mhz)
    latency = wait * 32 / team
    return np.hypot(issue, latency / teams) / hardware.multiprocessors, latency


def phase_microseconds(work: Sequence[np.ndarray], longest: Sequence[np.ndarray]) -> np.ndarray:
    """Estimate the time of bins that run side by side, from the work of each and its longest row's latency."""
    of_bins, latencies = np.asarray(work), np.asarray(longest)
    total = of_bins.sum(axis=0) + 1e-9
    tail = _TAIL * (of_bins * latencies).sum(axis=0) / total
    return (total**4 + latencies.max(axis=0) ** 4) ** 0.25 + tail + LAUNCH_MICROSECONDS * (of_bins > 0).sum(axis=0)


def microseconds_alone(served: Bin, fills: bool, groups: Groups, precision: Precision, hardware: Hardware) -> float:
    """Estimate the time of a phase in which one bin takes all these rows."""
    terms, teams = terms_of(served, groups.mean), teams_at_once(served, fills, precision, hardware)
    work, latency = row_costs(terms, weights()[kind_of(served, fills)], served.team, teams, hardware)
    return float(phase_microseconds([work @ groups.rows], [latency.max()]))
