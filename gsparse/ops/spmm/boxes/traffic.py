"""How often a plan's gathers from B would miss each cache, reckoned from the locality of a pattern."""

import bisect
import math
from typing import Any, NamedTuple

from gsparse.matrices.features import GRAINS, WINDOWS
from gsparse.ops.spmm.boxes.features import LOCALITY, LOCALITY_BY_LENGTH, LOCALITY_SIMILAR, POPULARITY
from gsparse.ops.spmm.family import Summary

SECTOR, LINE = 32, 128  # These are in bytes.


class Recurrence(NamedTuple):
    """The share of distinct places in B among consecutive nonzeros, for each window size of WINDOWS."""

    shares: list[float]

    def share(self, window: float) -> float:
        return _interpolate(window, (1, *WINDOWS), [1, *self.shares])

    def misses(self, nonzeros: float, places: float) -> float:
        """Return the miss rate of a cache that holds so many places, with compulsory and capacity misses."""
        footprints = [share * window for share, window in zip(self.shares, WINDOWS, strict=True)]
        full = min(max(bisect.bisect(footprints, places), 1), len(WINDOWS) - 1)
        new = (footprints[full] - footprints[full - 1]) / (WINDOWS[full] - WINDOWS[full - 1])
        if footprints[-1] <= places:
            new *= footprints[-1] / places
        return min(max(self.share(nonzeros) * min(WINDOWS[-1] / nonzeros, 1), new), 1)


class Locality(NamedTuple):
    """How often a plan's gathers return to the same sectors and lines of B."""

    near: Recurrence  # This counts sectors among consecutive nonzeros,
    anywhere: Recurrence  # and this among nonzeros from all over the matrix.
    lines_along: float  # The share of distinct lines in a warp's gather, if it runs along a row.
    lines_across: float


def locality_of(summary: Summary, similar: bool, reordered: float, pitch: int) -> Locality:
    """Estimate the locality of a plan's gathers from the pattern's summary.

    `reordered` is how far bands and sorting go toward a full sort by length. `pitch` is the bytes of a row of B.
    """
    own = summary[LOCALITY_SIMILAR if similar else LOCALITY]
    by_length: dict[str, Any] = summary[LOCALITY_BY_LENGTH] if reordered else own

    def share(own: list[float], by_length: list[float], nbytes: int) -> float:
        first, second = (_interpolate(nbytes / pitch, GRAINS, shares) for shares in (own, by_length))
        return first * (second / first) ** reordered

    return Locality(
        Recurrence([share(*pair, SECTOR) for pair in zip(own["along"], by_length["along"], strict=True)]),
        Recurrence([_interpolate(SECTOR / pitch, GRAINS, shares) for shares in summary[POPULARITY]["along"]]),
        share(own["along"][0], by_length["along"][0], LINE),
        share(own["across"], by_length["across"], LINE),
    )


def _interpolate(x: float, xs: tuple[int, ...], ys: list[float]) -> float:
    """Interpolate on logarithmic axes, and stay level beyond the ends."""
    after = bisect.bisect(xs, x)
    if after == 0:
        return ys[0]
    if after == len(xs):
        return ys[-1]
    return ys[after - 1] * (ys[after] / ys[after - 1]) ** math.log(x / xs[after - 1], xs[after] / xs[after - 1])
