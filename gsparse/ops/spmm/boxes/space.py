"""The boxes plans that the planner ranks, those that a full search always times, and the neighbours of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes import launch
from gsparse.ops.spmm.boxes.bundles import bundle_stats
from gsparse.ops.spmm.boxes.parts import WARP, Cut, Geometry, Level, Part
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.boxes.terms import LINE, SECTOR
from gsparse.runtime.device import Hardware

# ---- Bands of row length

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
    def matching(cls, parts: tuple[Part, ...], lengths: np.ndarray, geometry: Geometry) -> "Bands | None":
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


# ---- Plans

STRATEGIES = (*NAMED, "banded", "bundled", "segmented")

BUSY_THREADS = 1280  # So many threads keep a multiprocessor busy.
MIN_DEPTH, MAX_DEPTH = 4, 128
PADDED = 1.5  # This is the cap on growth of unsorted rows. Sorted ones would grow too much.


class InnerLoop(NamedTuple):
    """The choices that decide a kernel's inner loop."""

    lanes: int
    vectors: int = 1
    bundle: int = 1
    load: int = 4


class RowMapping(NamedTuple):
    """The choices that map rows to threads. Plans that differ only in these mostly share a kernel."""

    depth: float = 1  # It is relative to the depth that just fills the GPU.
    sort: bool = False
    block_size: int = 256
    similar: bool = False
    run: int = RUNS[0]


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[BoxesPlan]:
    """Return the plans worth ranking for a strategy, or for "auto"."""
    space = _Space(matrix, problem, hardware)
    if strategy in NAMED:
        return [space.plain(strategy, NAMED[strategy])]
    if strategy == "segmented":
        return [space.plain(strategy, part) for part in space.segmented_parts()]
    plans = [*space.banded()] if strategy != "bundled" else []
    plans += space.bundled(only_if_it_pays=strategy == "auto") if strategy != "banded" else ()
    return list(dict.fromkeys(plans))


def reference_plans(matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    """Return the named plans, and some plans of each step of the ablation that the shortlist lacks."""
    space = _Space(matrix, problem, hardware)
    plain = space.plain("banded", NAMED["warp_total"])
    team = 2 ** round(math.log2(max(matrix.nnz / max(matrix.shape[0], 1) / space.depth(plain), 1)))
    teams = {min(max(each, 1), plain.geometry.threads_in("block")) for each in (team // 2, team, 2 * team, 8 * team)}
    cuts = [rows_with_team(each, plain.geometry) for each in sorted(teams)]
    cuts += [Cut(level, "runs", 16 * plain.geometry.threads_in(level)) for level in ("warp", "block")]
    return [
        *(space.plain(name, part) for name, part in NAMED.items()),
        *(space.plain("banded", Part((cut,))) for cut in cuts),
        *(space.plain("segmented", part) for part in space.segmented_parts()),
        *(space.with_bands(plain, Bands(_clamp_depth(scale * space.depth(plain)))) for scale in (0.5, 1, 2)),
    ]


def around(plan: BoxesPlan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    """Return the plans that differ from this one in a single choice."""
    if plan.name in NAMED:  # A named plan is fixed.
        return []
    space = _Space(matrix, problem, hardware)
    switches = ["stream_a", "stream_c", "arithmetic", *["relative"] * (matrix.shape[1] > 0xFFFF)]
    switches += ["atomic"] * any(cut.splits_rows for part in plan.parts for cut in part.cuts)
    flips: list[dict[str, Any]] = [{switch: not getattr(plan, switch)} for switch in switches]
    plans = [replace(plan, **flip) for flip in flips]
    bands = Bands.matching(plan.parts, bundle_stats(matrix, plan.bundle, plan.similar).distinct_lengths, plan.geometry)
    if bands is None or plan.name == "segmented":
        return plans

    def changed(bands: Bands = bands, **changes: Any) -> BoxesPlan:
        return space.with_bands(replace(plan, **changes), bands)

    plans += [changed(bands._replace(depth=_clamp_depth(bands.depth * scale))) for scale in (0.5, 2, 4)]
    plans += [changed(bands._replace(run=run)) for run in RUNS]
    plans += [changed(bands._replace(load=load)) for load in (bands.load // 2, bands.load * 2) if 2 <= load <= 8]
    plans.append(changed(bands._replace(sort=not bands.sort), growth=PADDED if bands.sort else 1.0))
    plans += [changed(growth=growth) for growth in (1.0, PADDED, 2 * PADDED)]
    plans += [changed(block_size=size) for size in (plan.block_size // 2, plan.block_size * 2) if 64 <= size <= 512]
    plans += [changed(bundle=size) for size in (plan.bundle // 2, plan.bundle * 2) if 1 <= size <= 8]
    plans.append(changed(similar=not plan.similar))
    plans += [changed(lanes=loop.lanes, vectors=loop.vectors) for loop in space.loops() if loop.load == bands.load]
    return [each for each in dict.fromkeys(plans) if each != plan]


class _Space:
    """The boxes plans for one matrix, problem and GPU."""

    def __init__(self, matrix: Csr, problem: Problem, hardware: Hardware) -> None:
        self.matrix, self.problem, self.hardware = matrix, problem, hardware
        # The lanes and the vector that cover B's width, or as much of it as a warp can.
        itemsize = matrix.precision.itemsize
        self.vector = min(16 // itemsize if problem.layout == "row" else 1, problem.columns & -problem.columns)
        self.lanes = min(WARP, 1 << (problem.columns // self.vector - 1).bit_length())
        self.width = min(self.lanes * self.vector, problem.columns) * itemsize  # It is in bytes.
        # These are the shares of L2 that A, and B with C, would fill.
        self.a_share = matrix.nnz * (itemsize + 4) / hardware.l2_bytes
        self.dense_share = sum(matrix.shape) * problem.columns * itemsize / hardware.l2_bytes

    def plain(self, name: str, part: Part) -> BoxesPlan:
        return BoxesPlan(name, (part,), self.lanes, self.vector)

    def loops(self) -> list[InnerLoop]:
        """Return the inner loops to try. More vectors put more rows in flight, and a narrower panel caches better."""
        lanes, in_line = self.lanes, LINE // (self.vector * self.matrix.precision.itemsize)
        loops = [InnerLoop(lanes), InnerLoop(lanes, load=8), *[InnerLoop(lanes, load=2)] * (self.width < LINE)]
        if self.width >= LINE // 2 and lanes > 1:
            loops.append(InnerLoop(lanes // 2, 2, load=2))
        if self.width >= 2 * LINE:
            loops += [InnerLoop(lanes // 2, 2), InnerLoop(lanes // 2)]
        if self.width >= 4 * LINE:
            loops += [InnerLoop(in_line, 4, load=2), InnerLoop(in_line, 2, load=2), InnerLoop(in_line)]
        return [loop for loop in loops if self._fits_width(loop)]

    def banded(self) -> Iterator[BoxesPlan]:
        first, *others = self.loops()
        similar = self.width >= SECTOR and self._reuse(8, True) > 1.1 * self._reuse(8, False)
        choices = product((1, 0.5, 2), (False, True), (256, 128), sorted({False, similar}))
        mappings = [RowMapping(*choice) for choice in choices]
        for sort in (False, True):
            mappings += [
                RowMapping(4, sort),
                RowMapping(0.25, sort),
                RowMapping(1, sort, 64),
                RowMapping(1, sort, 512),
                RowMapping(1, sort, run=32),
            ]
        for mapping in mappings:
            yield (plan := self._plan(first, mapping))
            if plan.parts[-1].cuts[0].splits_rows and mapping.block_size == 256 and not mapping.similar:
                yield replace(plan, atomic=True)
            if 0.45 < self.a_share + self.dense_share < 1.5 and mapping.depth == 1 and not mapping.similar:
                yield replace(plan, stream_a=not plan.stream_a)
        yield from (self._plan(loop, mapping) for loop in others for mapping in self._few_mappings(similar))

    def bundled(self, only_if_it_pays: bool) -> Iterator[BoxesPlan]:
        """Yield plans with bundles. They multiply zeros, so they pay if B is wide and each load serves several rows."""
        for size in (2, 4):
            similar = self.width >= SECTOR and self._reuse(size, True) > 1.04 * self._reuse(size, False)
            needed = size ** (0.7 if self.width < SECTOR else 0.4 if self.width < LINE else 0.2)
            if not only_if_it_pays or self._reuse(size, similar) >= needed:
                loops = [InnerLoop(self.lanes, 1, size)]
                if self.width >= 2 * LINE:
                    loops.append(InnerLoop(self.lanes // 2, 2, size, 2))
                for loop in filter(self._fits_width, loops):
                    yield from (self._plan(loop, mapping) for mapping in self._few_mappings(similar))

    def segmented_parts(self) -> list[Part]:
        """Return parts whose boxes are even, whatever the rows' lengths."""
        depth, warp = min(self.depth(self.plain("warp_total", NAMED["warp_total"])), 32), WARP // self.lanes
        return [
            Part((Cut("thread", "merge_path", depth),), "block"),
            Part((Cut("thread", "nonzeros", depth),), "warp"),
            Part((Cut("thread", "runs", depth),), "block"),
            Part((Cut("thread", "runs", 2 * depth),), "warp"),
            Part((Cut("warp", "balanced", warp * depth),)),
            Part((Cut("thread", "balanced", depth),)),
            Part((Cut("thread", "merge_path", 2 * depth),)),
        ]

    def depth(self, plan: BoxesPlan) -> int:
        """Return the nonzeros for each thread: few enough to fill the GPU, and else many, which cost less to reduce."""
        gathers = bundle_stats(self.matrix, plan.bundle, plan.similar).gathers
        threads = min(BUSY_THREADS, self.hardware.registers // launch.registers(plan, self.matrix.precision))
        shares = -(-self.problem.columns // (plan.vector * plan.vectors))
        per_thread = gathers * shares / (self.hardware.multiprocessors * threads)
        return min(max(2 ** math.ceil(math.log2(max(per_thread, 1))), MIN_DEPTH), MAX_DEPTH)

    def with_bands(self, plan: BoxesPlan, bands: Bands) -> BoxesPlan:
        parts = bands.parts(bundle_stats(self.matrix, plan.bundle, plan.similar).distinct_lengths, plan.geometry)
        atomic = plan.atomic and parts[-1].cuts[0].splits_rows
        return replace(plan, name="bundled" if plan.bundle > 1 else "banded", parts=parts, atomic=atomic)

    def _plan(self, loop: InnerLoop, mapping: RowMapping) -> BoxesPlan:
        cols, footprint = self.matrix.shape[1], self.a_share + self.dense_share
        # Streaming A leaves L2 to B and C if they fit, but beside very wide rows of B it saves too little.
        crowds_out = self.a_share > 0.8 or (footprint > 0.6 and self.width >= SECTOR and self.dense_share < 0.5)
        plan = BoxesPlan(
            "banded",
            (Part((Cut("thread", "rows", 1),), load=loop.load),),
            loop.lanes,
            self.vector,
            loop.vectors,
            mapping.block_size,
            loop.bundle,
            mapping.similar,
            growth=1.0 if mapping.sort else PADDED,
            relative=self.width < LINE
            and bundle_stats(self.matrix, loop.bundle, mapping.similar).widest_span < 0xFFFF < cols,
            stream_a=crowds_out and self.width < 4 * LINE,
            stream_c=self.width >= SECTOR and footprint > (0.15 if self.width >= LINE else 0.6),
        )
        depth = _clamp_depth(mapping.depth * self.depth(plan))
        return self.with_bands(plan, Bands(depth, mapping.run, mapping.sort, loop.load))

    def _few_mappings(self, similar: bool) -> list[RowMapping]:
        usual, other = (128, 256) if self.width >= LINE else (256, 128)
        sizes = [(1, usual), (0.5, usual), (2, usual), (1, other)]
        return [RowMapping(depth, sort, size, similar) for depth, size in sizes for sort in (False, True)]

    def _reuse(self, size: int, similar: bool) -> float:
        return self.matrix.nnz / max(bundle_stats(self.matrix, size, similar).gathers, 1)

    def _fits_width(self, loop: InnerLoop) -> bool:
        """Return whether the loop suits B's width. Several vectors for each lane need whole panels."""
        panel = loop.lanes * self.vector * loop.vectors
        return loop.vectors == 1 or (self.vector > 1 and self.problem.columns % panel == 0)


def _clamp_depth(wanted: float) -> int:
    return min(max(int(wanted), DEPTHS[0]), DEPTHS[-1])
