"""Gives each of a part's finest boxes a seat: the place of its thread, or of its team, in the grid.

Seats count through the warps of a block, and then through the blocks. If a box holds more boxes than its owner has
members, the block makes several passes, and each pass counts as a block.
"""

from typing import NamedTuple

from gsparse.core.xp import Array, counts_to_offsets, namespace
from gsparse.ops.spmm.boxes.cutting import chopped, divided, ranks, rows_within
from gsparse.ops.spmm.boxes.parts import WARP, Geometry, Part


class Seating(NamedTuple):
    boxes: Array  # offsets in the stream
    seats: Array  # one for each box
    passes: int  # of all blocks together
    first_passes: Array | None  # of each block, and the end, unless each has one


def seating_of(rows: Array, part: Part, geometry: Geometry) -> Seating:
    """`rows` are the offsets of the part's rows in its stream."""
    xp, scheme, finest = namespace(rows), part.scheme(geometry), part.cuts[-1]
    whole = rows[:: len(rows) - 1]
    if len(part.cuts) == 1 and not scheme.sliced:
        boxes = rows if finest.partition == "rows" and not scheme.multirow else divided(whole, rows, finest)
        count = len(boxes) - 1
        return Seating(boxes, xp.arange(count), -(-count * scheme.team // geometry.threads_in("block")), None)

    boxes, by_level = whole, {}
    for cut in part.cuts:
        boxes = by_level[cut.level] = divided(boxes, rows, cut)
    if scheme.sliced:
        boxes = chopped(boxes, -(-xp.diff(boxes) // geometry.threads_in(finest.level)))
    elif not scheme.multirow:  # each row has a team
        boxes = rows_within(boxes, rows)
    in_warp = geometry.threads_in("warp") // scheme.team
    seats, first_passes = _nested(boxes, by_level.get("warp"), by_level.get("block"), in_warp, geometry)
    return Seating(boxes, seats, int(first_passes[-1]), first_passes if len(part.cuts) > 1 else None)


def _nested(
    boxes: Array, warp_boxes: Array | None, block_boxes: Array | None, in_warp: int, geometry: Geometry
) -> tuple[Array, Array]:
    """Boxes fill crews, which a warp seats at once. A warp's box is a job of some crews; a round has a job a warp."""
    xp, warps = namespace(boxes), geometry.block_size // WARP
    families = xp.searchsorted(boxes, block_boxes if warp_boxes is None else warp_boxes)
    crews = chopped(families, in_warp)
    jobs = xp.arange(len(crews)) if warp_boxes is None else xp.searchsorted(crews, families)
    job_starts = boxes[crews[jobs]]
    blocks = xp.searchsorted(job_starts, job_starts[:: len(jobs) - 1] if block_boxes is None else block_boxes)
    rounds = chopped(blocks, warps)

    round_of_job, warp_of_job = ranks(rounds)
    passes = xp.zeros((len(rounds) - 1, warps), jobs.dtype)
    passes[round_of_job, warp_of_job] = xp.diff(jobs)
    first_passes = counts_to_offsets(passes.max(axis=1))
    job, turn = ranks(jobs)
    warp_of_crew = (first_passes[round_of_job[job]] + turn) * warps + warp_of_job[job]
    crew, member = ranks(crews)
    if block_boxes is not None:
        first_passes = first_passes[xp.searchsorted(rounds, blocks)]
    return warp_of_crew[crew] * in_warp + member, first_passes
