"""The plans that the planner ranks, those that a full search always times, and the neighbours of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.boxes import launch
from gsparse.ops.spmm.boxes.bands import DEPTHS, RUNS, Bands, rows_with_team
from gsparse.ops.spmm.boxes.bundles import outline_of
from gsparse.ops.spmm.boxes.parts import WARP, Cut, Part
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.boxes.traffic import LINE, SECTOR
from gsparse.ops.spmm.family import Problem
from gsparse.runtime.device import Hardware

STRATEGIES = (*NAMED, "banded", "bundled", "segmented")

BUSY_THREADS = 1280  # for each multiprocessor
SHALLOWEST, DEEPEST = 4, 128
PADDED = 1.5  # the cap on growth of unsorted rows. Sorted ones would grow too much


class Walk(NamedTuple):
    """What decides a kernel's inner loop."""

    lanes: int
    vectors: int = 1
    bundle: int = 1
    load: int = 4


class Deal(NamedTuple):
    """How the rows are dealt to threads. Plans that differ only in this mostly share a kernel."""

    depth: float = 1  # relative to what just fills the GPU
    sort: bool = False
    block_size: int = 256
    similar: bool = False
    run: int = RUNS[0]


def shortlist(matrix: Csr, problem: Problem, hardware: Hardware, strategy: str) -> list[BoxesPlan]:
    space = _Space(matrix, problem, hardware)
    if strategy in NAMED:
        return [space.plain(strategy, NAMED[strategy])]
    if strategy == "segmented":
        return [space.plain(strategy, part) for part in space.segmented_parts()]
    plans = [*space.banded()] if strategy != "bundled" else []
    plans += space.bundled(only_if_it_pays=strategy == "auto") if strategy != "banded" else ()
    return list(dict.fromkeys(plans))


def reference_plans(matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    """The named plans, and some of each step of the ablation that the shortlist lacks."""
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
        *(space.with_bands(plain, Bands(_depth(scale * space.depth(plain)))) for scale in (0.5, 1, 2)),
    ]


def around(plan: BoxesPlan, matrix: Csr, problem: Problem, hardware: Hardware) -> list[BoxesPlan]:
    if plan.name in NAMED:  # they are fixed
        return []
    space = _Space(matrix, problem, hardware)
    switches = ["stream_a", "stream_c", "arithmetic", *["relative"] * (matrix.shape[1] > 0xFFFF)]
    switches += ["atomic"] * any(cut.splits_rows for part in plan.parts for cut in part.cuts)
    flips: list[dict[str, Any]] = [{switch: not getattr(plan, switch)} for switch in switches]
    plans = [replace(plan, **flip) for flip in flips]
    bands = Bands.of(plan.parts, outline_of(matrix, plan.bundle, plan.similar).distinct_lengths, plan.geometry)
    if bands is None or plan.name == "segmented":
        return plans

    def changed(bands: Bands = bands, **changes: Any) -> BoxesPlan:
        return space.with_bands(replace(plan, **changes), bands)

    plans += [changed(bands._replace(depth=_depth(bands.depth * scale))) for scale in (0.5, 2, 4)]
    plans += [changed(bands._replace(run=run)) for run in RUNS]
    plans += [changed(bands._replace(load=load)) for load in (bands.load // 2, bands.load * 2) if 2 <= load <= 8]
    plans.append(changed(bands._replace(sort=not bands.sort), growth=PADDED if bands.sort else 1.0))
    plans += [changed(growth=growth) for growth in (1.0, PADDED, 2 * PADDED)]
    plans += [changed(block_size=size) for size in (plan.block_size // 2, plan.block_size * 2) if 64 <= size <= 512]
    plans += [changed(bundle=size) for size in (plan.bundle // 2, plan.bundle * 2) if 1 <= size <= 8]
    plans.append(changed(similar=not plan.similar))
    plans += [changed(lanes=walk.lanes, vectors=walk.vectors) for walk in space.walks() if walk.load == bands.load]
    return [each for each in dict.fromkeys(plans) if each != plan]


class _Space:
    def __init__(self, matrix: Csr, problem: Problem, hardware: Hardware) -> None:
        self.matrix, self.problem, self.hardware = matrix, problem, hardware
        # The lanes and the vector that cover B's width, or as much of it as a warp can.
        itemsize = matrix.precision.itemsize
        self.vector = min(16 // itemsize if problem.layout == "row" else 1, problem.columns & -problem.columns)
        self.lanes = min(WARP, 1 << (problem.columns // self.vector - 1).bit_length())
        self.width = min(self.lanes * self.vector, problem.columns) * itemsize  # in bytes
        # How much of L2 they would fill.
        self.a_share = matrix.nnz * (itemsize + 4) / hardware.l2_bytes
        self.dense_share = sum(matrix.shape) * problem.columns * itemsize / hardware.l2_bytes

    def plain(self, name: str, part: Part) -> BoxesPlan:
        return BoxesPlan(name, (part,), self.lanes, self.vector)

    def walks(self) -> list[Walk]:
        """More vectors a lane put more rows in flight; a narrower panel of B stays in the caches better."""
        lanes, in_line = self.lanes, LINE // (self.vector * self.matrix.precision.itemsize)
        walks = [Walk(lanes), Walk(lanes, load=8), *[Walk(lanes, load=2)] * (self.width < LINE)]
        if self.width >= LINE // 2 and lanes > 1:
            walks.append(Walk(lanes // 2, 2, load=2))
        if self.width >= 2 * LINE:
            walks += [Walk(lanes // 2, 2), Walk(lanes // 2)]
        if self.width >= 4 * LINE:
            walks += [Walk(in_line, 4, load=2), Walk(in_line, 2, load=2), Walk(in_line)]
        return [walk for walk in walks if self._divides(walk)]

    def banded(self) -> Iterator[BoxesPlan]:
        first, *others = self.walks()
        similar = self.width >= SECTOR and self._reuse(8, True) > 1.1 * self._reuse(8, False)
        deals = [*map(Deal._make, product((1, 0.5, 2), (False, True), (256, 128), sorted({False, similar}), RUNS[:1]))]
        for sort in (False, True):
            deals += [Deal(4, sort), Deal(0.25, sort), Deal(1, sort, 64), Deal(1, sort, 512), Deal(1, sort, run=32)]
        for deal in deals:
            yield (plan := self._plan(first, deal))
            if plan.parts[-1].cuts[0].splits_rows and deal.block_size == 256 and not deal.similar:
                yield replace(plan, atomic=True)
            if 0.45 < self.a_share + self.dense_share < 1.5 and deal.depth == 1 and not deal.similar:
                yield replace(plan, stream_a=not plan.stream_a)
        yield from (self._plan(walk, deal) for walk in others for deal in self._few_deals(similar))

    def bundled(self, only_if_it_pays: bool) -> Iterator[BoxesPlan]:
        """Bundles store and multiply zeros, so they pay if B's rows are wide and each load serves several rows."""
        for size in (2, 4):
            similar = self.width >= SECTOR and self._reuse(size, True) > 1.04 * self._reuse(size, False)
            needed = size ** (0.7 if self.width < SECTOR else 0.4 if self.width < LINE else 0.2)
            if not only_if_it_pays or self._reuse(size, similar) >= needed:
                walks = [Walk(self.lanes, 1, size), *[Walk(self.lanes // 2, 2, size, 2)] * (self.width >= 2 * LINE)]
                yield from (
                    self._plan(*each) for each in product(filter(self._divides, walks), self._few_deals(similar))
                )

    def segmented_parts(self) -> list[Part]:
        """Even boxes, whatever the rows' lengths."""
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
        """Few nonzeros are spread over all threads; many are dealt in long boxes, which cost less to add up."""
        gathers = outline_of(self.matrix, plan.bundle, plan.similar).gathers
        threads = min(BUSY_THREADS, self.hardware.registers // launch.registers(plan, self.matrix.precision))
        shares = -(-self.problem.columns // (plan.vector * plan.vectors))
        per_thread = gathers * shares / (self.hardware.multiprocessors * threads)
        return min(max(2 ** math.ceil(math.log2(max(per_thread, 1))), SHALLOWEST), DEEPEST)

    def with_bands(self, plan: BoxesPlan, bands: Bands) -> BoxesPlan:
        parts = bands.parts(outline_of(self.matrix, plan.bundle, plan.similar).distinct_lengths, plan.geometry)
        atomic = plan.atomic and parts[-1].cuts[0].splits_rows
        return replace(plan, name="bundled" if plan.bundle > 1 else "banded", parts=parts, atomic=atomic)

    def _plan(self, walk: Walk, deal: Deal) -> BoxesPlan:
        cols, footprint = self.matrix.shape[1], self.a_share + self.dense_share
        # Streaming A leaves L2 to B and C if they fit, but beside very wide rows of B it saves too little.
        crowds_out = self.a_share > 0.8 or (footprint > 0.6 and self.width >= SECTOR and self.dense_share < 0.5)
        plan = BoxesPlan(
            "banded",
            (Part((Cut("thread", "rows", 1),), load=walk.load),),
            walk.lanes,
            self.vector,
            walk.vectors,
            deal.block_size,
            walk.bundle,
            deal.similar,
            growth=1.0 if deal.sort else PADDED,
            relative=self.width < LINE
            and outline_of(self.matrix, walk.bundle, deal.similar).widest_span < 0xFFFF < cols,
            stream_a=crowds_out and self.width < 4 * LINE,
            stream_c=self.width >= SECTOR and footprint > (0.15 if self.width >= LINE else 0.6),
        )
        return self.with_bands(plan, Bands(_depth(deal.depth * self.depth(plan)), deal.run, deal.sort, walk.load))

    def _few_deals(self, similar: bool) -> list[Deal]:
        usual, other = (128, 256) if self.width >= LINE else (256, 128)
        sizes = [(1, usual), (0.5, usual), (2, usual), (1, other)]
        return [Deal(depth, sort, size, similar) for depth, size in sizes for sort in (False, True)]

    def _reuse(self, size: int, similar: bool) -> float:
        return self.matrix.nnz / max(outline_of(self.matrix, size, similar).gathers, 1)

    def _divides(self, walk: Walk) -> bool:
        """Several vectors a lane need whole panels."""
        panel = walk.lanes * self.vector * walk.vectors
        return walk.vectors == 1 or (self.vector > 1 and self.problem.columns % panel == 0)


def _depth(wanted: float) -> int:
    return min(max(int(wanted), DEPTHS[0]), DEPTHS[-1])
