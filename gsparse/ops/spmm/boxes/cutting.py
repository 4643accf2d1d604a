"""The five partitions. A list of boxes is their offsets: where each begins in the stream, and where the last ends."""

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace, sorted_unique
from gsparse.ops.spmm.boxes.parts import Cut


def divided(parents: Array, rows: Array, cut: Cut) -> Array:
    """The boxes into which a cut divides its parents. Every row holds at least one place of the stream."""
    xp = namespace(rows)
    if cut.partition == "nonzeros":
        return chopped(parents, cut.size)
    if cut.partition == "merge_path":
        return _merge_path(parents, rows, cut.size)
    pieces = rows_within(parents, rows)
    if cut.partition == "runs":
        return chopped(pieces, cut.size)
    if cut.partition == "balanced":
        return _balanced(parents, pieces, cut.size)
    return pieces if cut.size == 1 else pieces[chopped(xp.searchsorted(pieces, parents), cut.size)]


def rows_within(parents: Array, rows: Array) -> Array:
    """The rows, cut where a parent ends."""
    return rows if len(parents) == 2 else sorted_unique(namespace(rows).concatenate([parents, rows]))


def chopped(offsets: Array, size: int | Array) -> Array:
    """Cuts each run into pieces of `size`, of which the last may be shorter. Each run may have a size of its own."""
    xp = namespace(offsets)
    run, piece = ranks(counts_to_offsets(-(-xp.diff(offsets) // size)))
    return xp.concatenate([offsets[run] + piece * (size[run] if xp.ndim(size) else size), offsets[-1:]])  # type: ignore[index]


def ranks(offsets: Array) -> tuple[Array, Array]:
    """For each item of these runs, its run and its place in that."""
    run = expand_offsets(offsets)
    return run, namespace(offsets).arange(len(run)) - offsets[run]


def _merge_path(parents: Array, rows: Array, size: int) -> Array:
    """A step is a nonzero or a row's end, so a row begins as many steps later as there are rows before it."""
    xp = namespace(rows)
    steps = chopped(parents + xp.searchsorted(rows, parents, side="right") - 1, size)
    return sorted_unique(steps - xp.searchsorted(rows + xp.arange(len(rows)), steps, side="right") + 1)


def _balanced(parents: Array, pieces: Array, size: int) -> Array:
    """Each box begins where the one before ends. Doubling the jumps finds them all in log n rounds."""
    xp = namespace(pieces)
    parent_end = parents[xp.searchsorted(parents[:-1], pieces, side="right")]
    jump = xp.searchsorted(pieces, xp.minimum(pieces + size, parent_end))
    starts = xp.zeros(1, jump.dtype)
    while int(starts[-1]) < len(pieces) - 1:
        starts, jump = xp.concatenate([starts, jump[starts]]), jump[jump]
    return pieces[sorted_unique(starts)]
