"""Features of a pattern, as plain data: how long its rows are, and how soon their columns recur.

Columns are sampled at evenly spaced places and counted on the host. So the device only gathers, and NumPy and CuPy give
the same features.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gsparse.core.xp import counts_to_offsets, to_host
from gsparse.matrices.csr import Csr

# The bins of lengths end at each number up to 16, and then four times an octave.
BIN_ENDS = np.concatenate([np.arange(16), (np.arange(4, 8) << np.arange(2, 30)[:, None]).ravel()])
LAGS = (1, 4, 16)  # Lengths are compared between rows that are this far apart.
# A window is a number of consecutive nonzeros, from one load of a warp to all that L2 sees at once.
WINDOWS = (32, 256, 2048, 16384, 131072, 1048576)
# A grain is a number of columns that count as one: a row of B, or a sector or a cache line if B is an fp32 vector.
GRAINS = (1, 8, 32)
SCATTERING_PRIME = 2_654_435_761
SAMPLED_NONZEROS, SAMPLED_ROWS, SAMPLED_WARPS, SAMPLED_STEPS, WARP = 2**16, 2**16, 128, 8, 32


def size_features(matrix: Csr) -> dict[str, int]:
    return {"rows": int(matrix.shape[0]), "cols": int(matrix.shape[1]), "nnz": matrix.nnz}


def length_features(lengths: np.ndarray) -> dict[str, Any]:
    """Return a histogram of row lengths, and their disorder at each of LAGS: 0 for equal rows, 1 for shuffled ones."""
    counts = np.bincount(lengths)
    present = np.flatnonzero(counts)
    _, firsts, sizes = np.unique(np.searchsorted(BIN_ENDS, present), return_index=True, return_counts=True)
    return {
        "longest": present[firsts + sizes - 1].tolist(),
        "rows": np.add.reduceat(counts[present], firsts).tolist(),
        "nonzeros": np.add.reduceat(counts[present] * present, firsts).tolist(),
        "disorder": [_rounded(_disorder(lengths, lag)) for lag in LAGS],
    }


def locality_features(matrix: Csr, order: np.ndarray | None = None) -> dict[str, Any]:
    """Return the number of distinct columns per nonzero, at each of GRAINS, if the rows are taken in `order`.

    `along` counts them in each of WINDOWS of consecutive nonzeros, and `across` among the n-th nonzeros of 32
    consecutive rows.
    """
    if matrix.nnz == 0:
        return {"along": [[1.0] * len(GRAINS) for _ in WINDOWS], "across": [1.0] * len(GRAINS)}
    lengths, starts = matrix.row_lengths, counts_to_offsets(matrix.row_lengths)[:-1]
    if order is not None:
        lengths, starts = lengths[order], starts[order]
    offsets = counts_to_offsets(lengths)

    def columns_at(entries: np.ndarray) -> np.ndarray:
        return to_host(matrix.indices[matrix.xp.asarray(entries)])

    def along(window: int) -> list[float]:
        places = _spaced_windows(matrix.nnz, window, SAMPLED_NONZEROS // window)
        if order is not None:
            rows = np.searchsorted(offsets, places, side="right") - 1
            places += starts[rows] - offsets[rows]
        return _distinct_shares(columns_at(places))

    # Rows are drawn by their nonzeros, so that a crowd of empty ones does not count.
    firsts = np.searchsorted(offsets, _spaced_windows(matrix.nnz, 1, SAMPLED_WARPS), side="right") - 1
    rows = np.minimum(firsts // WARP * WARP + np.arange(WARP), len(lengths) - 1)[:, None, :]
    steps = lengths[firsts][:, :, None] * np.arange(SAMPLED_STEPS)[:, None] // SAMPLED_STEPS
    present = steps < lengths[rows]
    across = np.where(present, columns_at((starts[rows] + steps) * present), -1).reshape(-1, WARP)
    shares = {window: along(window) for window in {min(window, matrix.nnz) for window in WINDOWS}}
    return {"along": [shares[min(window, matrix.nnz)] for window in WINDOWS], "across": _distinct_shares(across)}


def popularity_features(matrix: Csr) -> dict[str, Any]:
    """Return the `along` feature for nonzeros drawn from all over the matrix, as one multiprocessor meets them."""
    if matrix.nnz == 0:
        return {"along": locality_features(matrix)["along"]}
    places = np.arange(min(WINDOWS[-1], matrix.nnz)) * SCATTERING_PRIME % matrix.nnz
    columns = to_host(matrix.indices[matrix.xp.asarray(places)])
    samples = (columns[_spaced_windows(len(columns), window, SAMPLED_NONZEROS // window)] for window in WINDOWS)
    return {"along": list(map(_distinct_shares, samples))}


def describe_features(features: Mapping[str, Any]) -> str | None:
    """Return one line that describes features of lengths or of locality, or None for any other features."""
    if "disorder" in features:
        count, octaves = sum(features["rows"]), dict[int, int]()
        for longest, rows in zip(features["longest"], features["rows"], strict=True):
            end = longest and 1 << (longest - 1).bit_length()
            octaves[end] = octaves.get(end, 0) + rows
        return (
            f"mean {sum(features['nonzeros']) / max(count, 1):.3g}, longest {max(features['longest'], default=0)}, "
            f"disorder {features['disorder'][0]:g}; "
            + ", ".join(f"{rows} up to {end}" for end, rows in octaves.items())
        )
    if "along" in features:
        shares = ", ".join(
            f"{each[0]:.1%} of {window}" for window, each in zip(WINDOWS, features["along"], strict=True)
        )
        across = f", and in {features['across'][0]:.1%} across {WARP} rows" if "across" in features else ""
        return f"distinct columns in {shares} nonzeros{across}"
    return None


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """Return the rows in order of falling length. Lengths are capped at 16 bits, which sort in linear time."""
    return np.argsort(~np.minimum(lengths, 2**16 - 1).astype(np.uint16), kind="stable")


def _disorder(lengths: np.ndarray, lag: int) -> float:
    if len(lengths) <= lag:
        return 1.0
    rows = _spaced_windows(len(lengths) - lag, 64, SAMPLED_ROWS // 64).ravel()
    near, own = np.sqrt(lengths[rows + lag]), np.sqrt(lengths[rows])
    # The mean distance between two of n sorted values weighs the i-th by 2 i + 1 - n.
    at_random = 2 * np.dot(np.sort(own - own.min()), 2 * np.arange(len(own)) + 1 - len(own)) / len(own) ** 2
    return min(abs(near - own).mean() / at_random, 1.0) if at_random > 0 else 0.0


def _spaced_windows(total: int, window: int, count: int) -> np.ndarray:
    """Return the indices of up to `count` windows, and at least one, spread evenly over `total` items."""
    window = min(window, total)
    count = max(min(count, total // window), 1)
    firsts = (2 * np.arange(count) + 1) * (total - window) // (2 * count)
    return firsts[:, None] + np.arange(window)


def _distinct_shares(windows: np.ndarray) -> list[float]:
    """Return the share of columns that are distinct within their window, at each grain. Negative ones are padding."""
    ordered = np.sort(windows, axis=1)
    total = np.count_nonzero(ordered >= 0)
    return [_rounded(np.count_nonzero(np.diff(ordered // grain, prepend=-1)) / total) for grain in GRAINS]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
