"""Parts by bands of row length, each with a team to suit it."""

from itertools import product
from typing import NamedTuple

import numpy as np

from gsparse.ops.spmm.boxes.parts import Cut, Geometry, Level, Part

DEPTHS = tuple(2**bits for bits in range(1, 10))
RUNS = (16, 32, 64, 4)


class Bands(NamedTuple):
    """Gives each row the fewest threads that leave each at most `depth` nonzeros, and splits rows beyond a block."""

    depth: int
    run: int = RUNS[0]  # the nonzeros that a thread takes, at least, before a row is split between blocks
    sort: bool = False
    load: int = 4

    @classmethod
    def of(cls, parts: tuple[Part, ...], lengths: np.ndarray, geometry: Geometry) -> "Bands | None":
        """The shallowest bands that give these parts, if any do."""
        tried = (cls(depth, run, parts[0].sort, parts[0].load) for run, depth in product(RUNS, DEPTHS))
        return next((bands for bands in tried if bands.parts(lengths, geometry) == parts), None)

    def parts(self, lengths: np.ndarray, geometry: Geometry) -> tuple[Part, ...]:
        """A part for each band that holds one of these lengths."""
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
    level: Level = "thread" if team == 1 else "warp" if team <= geometry.threads_in("warp") else "block"
    return Cut(level, "rows", geometry.threads_in(level) // team)
