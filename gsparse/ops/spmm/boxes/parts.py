"""The parts of a boxes plan: how each cuts its stream of nonzeros into boxes, and which worker runs each box.

A list of boxes is their offsets: where each begins in the stream, and where the last ends. A worker is the thread, or
the team of threads, that runs one box. Workers are numbered through the warps of a block, and then through the blocks.
If a box holds more boxes than its owner has workers, the block makes several passes, and each pass has workers of its
own.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace, sorted_unique

WARP = 32
Level = Literal["thread", "warp", "block"]
Partition = Literal["rows", "runs", "nonzeros", "balanced", "merge_path"]
LEVELS: tuple[Level, ...] = get_args(Level)  # They go from fine to coarse.
PARTITIONS: tuple[Partition, ...] = get_args(Partition)


class Geometry(NamedTuple):
    """A "thread" that owns a box is a group of `lanes` CUDA threads, which share its nonzeros and differ in column."""

    lanes: int
    block_size: int  # It counts CUDA threads.

    def threads_in(self, level: Level) -> int:
        return {"thread": self.lanes, "warp": WARP, "block": self.block_size}[level] // self.lanes


@dataclass(frozen=True)
class Cut:
    """A partition that divides each box of the level above, or the whole stream of nonzeros, into boxes."""

    level: Level
    partition: Partition
    size: int

    @property
    def one_row(self) -> bool:
        return self.partition == "runs" or (self.partition == "rows" and self.size == 1)

    @property
    def splits_rows(self) -> bool:
        return self.partition in ("runs", "nonzeros", "merge_path")

    def __str__(self) -> str:
        return f"{self.partition.replace('_', ' ')}({self.size})"


class Scheme(NamedTuple):
    """The properties of a part's kernel that follow from its cuts."""

    team: int  # So many threads take turns in one row.
    multirow: bool  # A thread walks over several rows, and so needs a bitmap of their ends.
    sliced: bool  # The finest box is a warp's or a block's, whose threads each take an even slice of it.
    join: Level  # A scan joins the pieces of a split row up to this level. Beyond it, they meet in memory.


@dataclass(frozen=True)
class Part:
    """Some of A's rows, and how they are cut into boxes, laid out and reduced."""

    cuts: tuple[Cut, ...]  # They go from coarse to fine.
    join: Level = "thread"  # The pieces of a split row also meet at this level, above the cuts.
    longest: int | None = None  # The part takes the rows up to this length that no earlier part took,
    until: int | None = None  # and that come before this row.
    sort: bool = False  # The longest rows come first, so that siblings are alike.
    load: int = 4  # A thread loads so many nonzeros at once.

    def scheme(self, geometry: Geometry) -> Scheme:
        return _scheme(self.cuts, self.join, geometry)

    def reductions(self, geometry: Geometry) -> dict[Level, str]:
        """Return the reduction of each level at which anything is added, from fine to coarse."""
        scheme, finest = self.scheme(geometry), self.cuts[-1].level
        own: Level = "thread" if scheme.multirow else finest
        found = {own: "BITMAP" if scheme.multirow else "TOTAL"}
        for level in LEVELS[LEVELS.index(own) + 1 : LEVELS.index(scheme.join) + 1]:
            one_row = any(cut.one_row and LEVELS.index(cut.level) >= LEVELS.index(level) for cut in self.cuts)
            found[level] = "TOTAL" if one_row else "SEGMENT" if scheme.multirow else "BITMAP"
        return found

    def covers(self, other: "Part") -> bool:
        """Return whether this part leaves no row for the other."""
        bounds = (self.longest, other.longest), (self.until, other.until)
        return all(mine is None or (theirs is not None and theirs <= mine) for mine, theirs in bounds)

    def unsupported(self) -> str | None:
        if not {self.join, *(cut.level for cut in self.cuts)} <= set(LEVELS):
            return "the levels are thread, warp and block"
        if not self.cuts:
            return "a part needs a partition at one level at least"
        if any(LEVELS.index(coarse.level) <= LEVELS.index(fine.level) for coarse, fine in pairwise(self.cuts)):
            return "a part has at most one partition at each level, from block to thread"
        if any(cut.partition not in PARTITIONS for cut in self.cuts):
            return "the partitions are rows, runs, nonzeros, balanced and merge path"
        if not all(1 <= cut.size < 2**31 for cut in self.cuts):
            return "a box holds at least one row or nonzero, and fewer than 2^31"
        if not all(0 <= (bound or 0) < 2**31 for bound in (self.longest, self.until)):
            return "a part's bounds lie between 0 and 2^31 - 1"
        if self.load not in (1, 2, 4, 8):
            return "a thread loads 1, 2, 4 or 8 nonzeros at once"
        return None

    def described(self, geometry: Geometry) -> str:
        cuts, reductions = {cut.level: str(cut) for cut in self.cuts}, self.reductions(geometry)
        shown = [level for level in LEVELS if level in cuts or level in reductions]
        if "warp" not in cuts and "block" in reductions:  # A block's reduction implies that of its warps.
            shown = [level for level in shown if level != "warp"]
        levels = (" ".join(filter(None, [level, cuts.get(level), reductions.get(level)])) for level in shown)
        bounds = [f"to {self.longest}"] * (self.longest is not None)
        bounds += [f"before row {self.until}"] * (self.until is not None)
        return f"{', '.join(bounds)}{': ' * bool(bounds)}{'sorted ' * self.sort}{', then '.join(levels)}"


@cache
def _scheme(cuts: tuple[Cut, ...], join: Level, geometry: Geometry) -> Scheme:
    finest = cuts[-1]
    threads = geometry.threads_in(finest.level)
    if any(cut.one_row for cut in cuts):
        team, multirow = threads, False
    elif finest.partition == "rows" and threads % finest.size == 0:  # Each row gets an even share of the threads.
        team, multirow = threads // finest.size, False
    else:
        team, multirow = 1, True
    sliced = multirow and finest.level != "thread"
    splitting = [LEVELS.index(cut.level) for cut in cuts if cut.splits_rows] + [0] * sliced
    top = max(LEVELS.index(join), LEVELS.index(cuts[0].level))
    return Scheme(team, multirow, sliced, LEVELS[top] if min(splitting, default=top) < top else "thread")


@dataclass(frozen=True)
class BoxesConfig:
    """The fields of a `BoxesPlan`, which are all that the encoder and the launch need."""

    name: str
    parts: tuple[Part, ...]  # Each takes what it can of the rows that the ones before have left.
    lanes: int  # So many neighbouring CUDA threads share a nonzero.
    vector: int  # A lane loads so many adjacent columns of B at once.
    vectors: int = 1  # A lane has so many vectors. A wider B is cut into panels.
    block_size: int = 256
    bundle: int = 1  # So many rows act as one, and so share their loads of B.
    similar: bool = False  # Rows are first sorted by the columns that they share.
    growth: float = 1.0  # A part may grow by this factor if padding lets arithmetic replace its offsets.
    interleave: bool = True  # A warp's boxes are padded to the longest, so that their loads coalesce.
    narrow: bool = True  # Column indices take the smallest type that holds A's width.
    relative: bool = False  # Column indices take 16 bits, and count from their box's first column.
    arithmetic: bool = False  # Formulas with narrow tables replace the other arrays, even if no line fits.
    stream_a: bool = False  # A leaves the caches before B does.
    stream_c: bool = False
    atomic: bool = False  # The pieces of a split row are added as they arrive, not in a fixed order.

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.lanes, self.block_size)

    @property
    def siblings(self) -> int:
        """The number of threads whose nonzeros are interleaved."""
        return self.geometry.threads_in("warp") if self.interleave else 1

    @property
    def panel(self) -> int:
        """The number of columns of B that a block takes."""
        return self.lanes * self.vector * self.vectors


# ---- The five partitions


def divide(parents: Array, rows: Array, cut: Cut) -> Array:
    """Return the boxes into which a cut divides its parents. Every row holds at least one place of the stream."""
    xp = namespace(rows)
    if cut.partition == "nonzeros":
        return chop(parents, cut.size)
    if cut.partition == "merge_path":
        return _merge_path(parents, rows, cut.size)
    pieces = cut_rows_at(parents, rows)
    if cut.partition == "runs":
        return chop(pieces, cut.size)
    if cut.partition == "balanced":
        return _balanced(parents, pieces, cut.size)
    return pieces if cut.size == 1 else pieces[chop(xp.searchsorted(pieces, parents), cut.size)]


def cut_rows_at(parents: Array, rows: Array) -> Array:
    """Return the offsets of the rows, with a further cut wherever a parent box ends."""
    return rows if len(parents) == 2 else sorted_unique(namespace(rows).concatenate([parents, rows]))


def chop(offsets: Array, size: int | Array) -> Array:
    """Cut each run into pieces of `size`, of which the last may be shorter. Each run may have a size of its own."""
    xp = namespace(offsets)
    run, piece = rank_in_runs(counts_to_offsets(-(-xp.diff(offsets) // size)))
    return xp.concatenate([offsets[run] + piece * (size[run] if xp.ndim(size) else size), offsets[-1:]])  # type: ignore[index]


def rank_in_runs(offsets: Array) -> tuple[Array, Array]:
    """Return, for each item of these runs, its run and its position in that run."""
    run = expand_offsets(offsets)
    return run, namespace(offsets).arange(len(run)) - offsets[run]


def _merge_path(parents: Array, rows: Array, size: int) -> Array:
    """Cut every `size` steps. A step is a nonzero or a row's end, so row i begins i steps after its first nonzero."""
    xp = namespace(rows)
    steps = chop(parents + xp.searchsorted(rows, parents, side="right") - 1, size)
    return sorted_unique(steps - xp.searchsorted(rows + xp.arange(len(rows)), steps, side="right") + 1)


def _balanced(parents: Array, pieces: Array, size: int) -> Array:
    """Cut at the first row end past each `size` nonzeros. Pointer doubling finds all cuts in log n rounds."""
    xp = namespace(pieces)
    parent_end = parents[xp.searchsorted(parents[:-1], pieces, side="right")]
    jump = xp.searchsorted(pieces, xp.minimum(pieces + size, parent_end))
    starts = xp.zeros(1, jump.dtype)
    while int(starts[-1]) < len(pieces) - 1:
        starts, jump = xp.concatenate([starts, jump[starts]]), jump[jump]
    return pieces[sorted_unique(starts)]


# ---- Assigning boxes to workers


class Assignment(NamedTuple):
    """A part's finest boxes, and the worker that runs each."""

    boxes: Array  # The offsets of the boxes in the stream.
    workers: Array  # Each box's worker.
    passes: int  # The passes of all blocks together.
    first_passes: Array | None  # Each block's first pass and then the end, or None if each makes one pass.


def assign_workers(rows: Array, part: Part, geometry: Geometry) -> Assignment:
    """Cut a part into its finest boxes, and assign each to a worker. `rows` holds the rows' offsets in the stream."""
    xp, scheme, finest = namespace(rows), part.scheme(geometry), part.cuts[-1]
    whole = rows[:: len(rows) - 1]
    if len(part.cuts) == 1 and not scheme.sliced:
        boxes = rows if finest.partition == "rows" and not scheme.multirow else divide(whole, rows, finest)
        count = len(boxes) - 1
        return Assignment(boxes, xp.arange(count), -(-count * scheme.team // geometry.threads_in("block")), None)

    boxes, by_level = whole, {}
    for cut in part.cuts:
        boxes = by_level[cut.level] = divide(boxes, rows, cut)
    if scheme.sliced:
        boxes = chop(boxes, -(-xp.diff(boxes) // geometry.threads_in(finest.level)))
    elif not scheme.multirow:  # Each row has a team.
        boxes = cut_rows_at(boxes, rows)
    in_warp = geometry.threads_in("warp") // scheme.team
    workers, first_passes = _assign_nested(boxes, by_level.get("warp"), by_level.get("block"), in_warp, geometry)
    return Assignment(boxes, workers, int(first_passes[-1]), first_passes if len(part.cuts) > 1 else None)


def _assign_nested(
    boxes: Array, warp_boxes: Array | None, block_boxes: Array | None, in_warp: int, geometry: Geometry
) -> tuple[Array, Array]:
    """Return each box's worker and each block's first pass, for a part with boxes on several levels.

    Boxes form batches of `in_warp`, which a warp runs one at a time. The batches of one warp-level box are a task. A
    block works in rounds, which give each of its warps one task, and last as many passes as the longest has batches.
    """
    xp, warps = namespace(boxes), geometry.block_size // WARP
    parents = xp.searchsorted(boxes, block_boxes if warp_boxes is None else warp_boxes)
    batches = chop(parents, in_warp)
    tasks = xp.arange(len(batches)) if warp_boxes is None else xp.searchsorted(batches, parents)
    task_starts = boxes[batches[tasks]]
    blocks = xp.searchsorted(task_starts, task_starts[:: len(tasks) - 1] if block_boxes is None else block_boxes)
    rounds = chop(blocks, warps)

    round_of_task, warp_of_task = rank_in_runs(rounds)
    passes = xp.zeros((len(rounds) - 1, warps), tasks.dtype)
    passes[round_of_task, warp_of_task] = xp.diff(tasks)
    first_passes = counts_to_offsets(passes.max(axis=1))
    task, turn = rank_in_runs(tasks)
    warp_of_batch = (first_passes[round_of_task[task]] + turn) * warps + warp_of_task[task]
    batch, member = rank_in_runs(batches)
    if block_boxes is not None:
        first_passes = first_passes[xp.searchsorted(rounds, blocks)]
    return warp_of_batch[batch] * in_warp + member, first_passes
