"""The plans worth trying. Most are bands of row length, with a team to suit each."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gsparse.kernels.boxes.bundles import bundle_lengths
from gsparse.kernels.boxes.parts import WARP, Cut, Geometry, Level, Part
from gsparse.kernels.boxes.plan import NAMED, BoxesPlan
from gsparse.kernels.family import Problem
from gsparse.matrices.csr import Csr
from gsparse.runtime.device import Hardware

STRATEGIES = (*NAMED, "banded")

BUSY_THREADS = 1280  # for each multiprocessor
SHALLOWEST, DEEPEST = 4, 128
STREAMED_FROM = 5_000_000  # nonzeros: about what L2 holds


class Bands(NamedTuple):
    """Gives each row the fewest threads that leave each at most `depth` nonzeros, and splits rows beyond a block."""

    depth: int
    run: int = 16  # the nonzeros that a thread takes, at least, before a row is split between blocks
    sort: bool = False
    load: int = 4

    def parts(self, lengths: np.ndarray, geometry: Geometry) -> tuple[Part, ...]:
        """`lengths` are the distinct ones."""
        block_threads = geometry.threads_in("block")
        teams = [1 << bits for bits in range(block_threads.bit_length())]
        bounds = [team * self.depth for team in teams[:-1]] + [block_threads * max(self.run, self.depth)]
        cuts = [*(_rows_with_team(team, geometry) for team in teams), Cut("block", "runs", bounds[-1])]
        *used, last = np.unique(np.searchsorted(bounds, lengths)).tolist() or [0]
        longest = [*(bounds[band] for band in used), None]
        return tuple(
            Part((cuts[band],), longest=bound, sort=self.sort, load=self.load)
            for band, bound in zip([*used, last], longest, strict=True)
        )


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[BoxesPlan]:
    lanes, vector = columns_per_thread(matrix, problem)
    if strategy in NAMED:
        return [BoxesPlan(strategy, (NAMED[strategy],), lanes, vector)]
    # Few nonzeros are spread over all threads; many are dealt in long boxes, which cost less to add up.
    per_thread = matrix.nnz * -(-problem.columns // vector) / (hardware.multiprocessors * BUSY_THREADS)
    depth = min(max(2 ** math.ceil(math.log2(max(per_thread, 1))), SHALLOWEST), DEEPEST)
    lengths = np.unique(bundle_lengths(matrix, 1, False))
    plain = BoxesPlan("banded", (), lanes, vector, stream_a=matrix.nnz >= STREAMED_FROM)
    plans = [
        replace(
            plain, parts=Bands(deep, sort=sort).parts(lengths, Geometry(lanes, size)), block_size=size, growth=growth
        )
        for deep in (depth, depth // 2, 2 * depth)
        for size in (256, 128)
        for sort, growth in ((False, 1.5), (True, 1.0))
    ]
    return list(dict.fromkeys(plans))


def landmarks(matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    return [plan for name in NAMED for plan in shortlist(matrix, problem, hardware, name)]


def around(plan: BoxesPlan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    return [replace(plan, parts=tuple(replace(part, load=load) for part in plan.parts)) for load in (2, 4, 8)]


def _rows_with_team(team: int, geometry: Geometry) -> Cut:
    level: Level = "thread" if team == 1 else "warp" if team <= geometry.threads_in("warp") else "block"
    return Cut(level, "rows", geometry.threads_in(level) // team)


def columns_per_thread(matrix: Csr, problem: Problem) -> tuple[int, int]:
    """The lanes and the vector that cover B's width, or as much of it as a warp can."""
    widest = 16 // matrix.precision.itemsize if problem.layout == "row" else 1
    vector = min(widest, problem.columns & -problem.columns)
    return min(WARP, 1 << (problem.columns // vector - 1).bit_length()), vector
