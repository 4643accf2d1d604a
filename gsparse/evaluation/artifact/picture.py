"""A small matrix with its boxes, as the encoder's own partitions cut them."""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gsparse.evaluation.artifact.canvas import BLUE, GREEN, ORANGE, finished, panels, styled
from gsparse.evaluation.artifact.exhibits import Figure
from gsparse.matrices.generators import generate
from gsparse.ops.spmm.boxes.cutting import divided
from gsparse.ops.spmm.boxes.parts import Cut

PLANS = (
    (Cut("warp", "rows", 4), Cut("thread", "rows", 1)),
    (Cut("warp", "balanced", 20), Cut("thread", "runs", 3)),
    (Cut("warp", "nonzeros", 20), Cut("thread", "nonzeros", 5)),
)
COLOURS = (BLUE, ORANGE, GREEN)
BREAK = (np.nan, np.nan)


@styled
def boxes_figure() -> Figure:
    matrix = generate("mycielskian", order=5)
    axes = panels(1, len(PLANS), height=3.6, below=0.1, left=0.1)
    for each, (warp, thread) in zip(axes, PLANS, strict=True):
        draw_boxes(each, matrix, warp, thread)
    note = (
        f"The {matrix.nnz} nonzeros of mycielskian5 form one stream in row order. Each plan cuts it into boxes for "
        "warps, told apart by colour, and those into boxes for threads. A thread's box that goes on in the next row "
        "needs the reduction BITMAP. Real boxes are larger."
    )
    return finished(axes, "boxes", "A matrix with its boxes", note)


def draw_boxes(axes: Any, matrix: csr_array, warp: Cut, thread: Cut) -> None:
    warps = divided(np.array([0, matrix.nnz]), matrix.indptr, warp)
    threads = divided(warps, matrix.indptr, thread)
    rows, columns = matrix.tocoo().coords
    # Each colour's strokes are one line, which NaN interrupts.
    bars: dict[str, list] = {colour: [] for colour in COLOURS}
    turns: dict[str, list] = {colour: [] for colour in COLOURS}
    for begin, end in pairwise(threads):
        colour = COLOURS[(np.searchsorted(warps, begin, side="right") - 1) % len(COLOURS)]
        pieces = [(columns[begin:end][rows[begin:end] == row], row) for row in np.unique(rows[begin:end])]
        for piece, row in pieces:
            bars[colour] += [(piece[0] - 0.01, row), (piece[-1], row), BREAK]
        for (above, row), (below, _) in pairwise(pieces):
            turns[colour] += [
                (above[-1], row),
                (above[-1], row + 0.5),
                (below[0], row + 0.5),
                (below[0], row + 1),
                BREAK,
            ]
    for colour in COLOURS:
        bar = {"linewidth": 6, "alpha": 0.45, "solid_capstyle": "round"}
        axes.plot(*zip(*bars[colour], strict=True), color=colour, label="a thread's box", **bar)
        axes.plot(*zip(*turns[colour], strict=True), color=colour, linewidth=0.6, label="it goes on in the next row")
    axes.plot(columns, rows, "k.", markersize=4, label="nonzero")
    height, width = matrix.shape
    axes.set(title=f"warp {warp}, thread {thread}", xticks=[], yticks=[], xlim=(-1, width), ylim=(height, -1))
    axes.spines[:].set(visible=True, color="#cccccc")
