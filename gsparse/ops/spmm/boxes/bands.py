"""Parts by bands of row length, each with a team to suit it."""

from itertools import product
from typing import NamedTuple

import numpy as np

from gsparse.ops.spmm.boxes.parts import Cut, Geometry, Level, Part

DEPTHS = tuple(2**bits for bits in range(1, 10))
RUNS = (16, 32, 64, 4)


class Bands(NamedTuple):
    """A rule that makes a part for each band of row lengths.

    A row gets the fewest threads that leave each at most `depth` nonzeros. Longer rows are split between blocks.
    """

    depth: int
    run: int = RUNS[0]  # A thread takes at least so many nonzeros before a row is split between blocks.
    sort: bool = False
    load: int = 4

    @classmethod
    def of(cls, parts: tuple[Part, ...], lengths: np.ndarray, geometry: Geometry) -> "Bands | None":
        """Return the shallowest bands that give these parts, or None if no bands do."""
        tried = (cls(depth, run, parts[0].sort, parts[0].load) for run, depth in product(RUNS, DEPTHS))
        return next((bands for bands in tried if bands.parts(lengths, geometry) == parts), None)

    def parts(self, lengths: np.ndarray, geometry: Geometry) -> tuple[Part, ...]:
        """Return a part for each band that holds one of these row lengths."""
        block_threads = geometry.threads_in("block")
        bounds = [self.depth << bits for bits in range(block_threads.bit_length() - 1)]
        bounds.append(block_threads * max(self.run, self.depth))
        used = np.flatnonzero(np.bincount(np.searchsorted(bounds, lengths))).tolist() or [0]
        return tuple(
            Part(
                (rows_with_team(1 << band, geometry) if band < len(bounds) else Cut("block", "runs", bounds[-1]),),
                longest=bounds[band] if band < used[-1] else None,
                sort=self.sort,
                load=self.load,
            )
            for band in used
        )


def rows_with_team(team: int, geometry: Geometry) -> Cut:
    """Return the cut that gives each row a team of this many threads."""
    level: Level = "thread" if team == 1 else "warp" if team <= geometry.threads_in("warp") else "block"
    return Cut(level, "rows", geometry.threads_in(level) // team)
