"""The rows of a product, in groups so alike that any plan sends each group to one bin."""

from dataclasses import dataclass

import numpy as np

from gsparse.core.xp import Array, counts_to_offsets, namespace, to_host
from gsparse.ops.spgemm.phases import Analysis
from gsparse.ops.spgemm.plan import LANES, Bin
from gsparse.runtime.arrays import Compressed

# Limits are powers of two from these up, or else take in all rows.
LEAST_LIMITS = {"ways": 4, "products": 32, "entries": 16, "span": 256}
_MOST_MERGED_WAYS = 16


@dataclass(frozen=True)
class Groups:
    """Each array has an item for each group. Rows without products are in none."""

    rows: np.ndarray
    mean: dict[str, np.ndarray]  # of ways, products, entries and span; and of the rounds of each walk by rows
    most: dict[str, np.ndarray]  # of the first four

    def where(self, chosen: np.ndarray) -> "Groups":
        mean, most = ({name: each[chosen] for name, each in of.items()} for of in (self.mean, self.most))
        return Groups(self.rows[chosen], mean, most)

    def while_counting(self) -> "Groups":
        """Entries are then known only by their bound, and a copy of one row of B is not counted."""
        mean, most = (of | {"entries": np.minimum(of["products"], of["span"])} for of in (self.mean, self.most))
        return Groups(self.rows, mean, most).where(self.most["ways"] > 1)


def rows_of(analysis: Analysis) -> dict[str, np.ndarray]:
    """The features of every row, from a binned analysis in NumPy or CuPy arrays."""
    records = to_host(analysis.workspace[: 4 * analysis.a.shape[0]]).reshape(-1, 4)
    return features_of(records, analysis.a, analysis.b)


def features_of(records: np.ndarray, a: Compressed, b: Compressed) -> dict[str, np.ndarray]:
    products, _, span, entries = records.T
    lengths = namespace(b.offsets).diff(b.offsets)[a.columns]
    rounds = {f"rounds{lanes}": _rounds(lengths, a.offsets, lanes) for lanes in LANES}
    return {"ways": np.diff(to_host(a.offsets)), "products": products, "entries": entries, "span": span} | rounds


def grouped(features: dict[str, np.ndarray]) -> tuple[Groups, np.ndarray]:
    """Also gives each row's group, or -1."""
    present = features["products"] > 0
    features = {name: each[present] for name, each in features.items()}
    keys = (features["ways"] > 1).astype(np.int64)
    for name, least in LEAST_LIMITS.items():
        cap = 2 * _MOST_MERGED_WAYS if name == "ways" else None
        keys = 32 * keys + np.frexp(features[name].clip(least, cap) - 1)[1]
    _, group, rows = np.unique(keys, return_inverse=True, return_counts=True)
    most = {name: np.zeros(len(rows), features[name].dtype) for name in LEAST_LIMITS}
    for name, greatest in most.items():
        np.maximum.at(greatest, group, features[name])
    of_row = np.full(len(present), -1)
    of_row[present] = group
    return Groups(rows, {name: np.bincount(group, each) / rows for name, each in features.items()}, most), of_row


def _rounds(lengths: Array, offsets: Array, lanes: int) -> np.ndarray:
    """About how often each row's walk loads: ways go side by side, for as long as the longest of them lasts."""
    xp, together = namespace(lengths), 32 // lanes * Bin("dense", 32, lanes=lanes).depth
    padded = xp.zeros((len(lengths) // together + 1) * together, lengths.dtype)
    padded[: len(lengths)] = lengths
    of_batch = (padded.reshape(-1, together).max(axis=1) + (lanes - 1)) // lanes
    before = counts_to_offsets(of_batch)[offsets // together] * together + of_batch[offsets // together] * (
        offsets % together
    )
    return np.diff(to_host(before)) / together
