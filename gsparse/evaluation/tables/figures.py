"""The paper's figures. Matplotlib is set up so that equal data gives equal bytes."""

import io
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.evaluation.tables.speedups import geometric_mean
from gsparse.evaluation.tables.table import Exhibit, Figure, Placeholder
from gsparse.evaluation.tables.weights import (
    MODEL_OF_SHAPE,
    PAPER_WIDTHS,
    compute_memory_limit_us,
    describe_launches,
    describe_memory_limit,
    describe_missing,
    select_layers,
)
from gsparse.matrices.generators import generate
from gsparse.ops.spmm.boxes.parts import Cut, divide

try:
    import matplotlib.figure
    import matplotlib.style
except ImportError as error:
    raise InputError("the report's figures need matplotlib; install gsparse[report]") from error

WIDTH_INCHES = 9
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#999999"  # Colour-blind readers can tell these apart.
# Each figure starts from the default style, whatever the matplotlibrc of the user says, and applies this one.
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e5e5",
    "legend.frameon": False,
    "text.parse_math": False,  # A matrix's name may hold a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "gsparse",
    "pdf.compression": 0,  # The output of zlib depends on its build.
}
OMITTED_METADATA = {"svg": ["Date", "Creator"], "pdf": ["CreationDate", "Creator", "Producer"]}


def make_panels(
    rows: int, columns: int, height: float, bottom: float, left: float = 0.6, one_scale: bool = True
) -> Sequence[Any]:
    """Return the axes of a new figure, row by row. They share one y scale, or else one for each column.

    The margins are given in inches, since fitted ones would depend on the installed fonts.
    """
    canvas = matplotlib.figure.Figure((WIDTH_INCHES, height))
    margins = {"left": left / WIDTH_INCHES, "right": 0.99, "bottom": bottom / height, "top": 1 - 0.6 / height}
    grid = margins | {"wspace": 0.08 if one_scale else 0.16, "hspace": 0.25}
    scales: Any = "all" if one_scale else "col"
    return list(canvas.subplots(rows, columns, sharex=True, sharey=scales, squeeze=False, gridspec_kw=grid).flat)


def render(panels: Sequence[Any], name: str, title: str, note: str) -> Figure:
    """Add one legend above all panels, and render their figure as SVG and PDF."""
    canvas = panels[0].figure
    keys = {label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    canvas.legend(keys.values(), keys, loc="upper center", ncols=len(keys))

    def save(form: str) -> bytes:
        content = io.BytesIO()
        canvas.savefig(content, format=form, metadata=dict.fromkeys(OMITTED_METADATA[form]))
        return content.getvalue()

    return Figure(name, title, note, save("svg"), save("pdf"))


@matplotlib.style.context(STYLE, after_reset=True)
def plot_layer_shapes(rows: pd.DataFrame, suffix: str) -> Exhibit:
    title, sparsities = "TFLOP/s by layer shape", (0.7, 0.9)
    layers = select_layers(rows, "weights", "opt66b").query("pattern == 'random'")
    layers = layers[layers["sparsity"].isin(sparsities)].drop_duplicates(["matrix", "sparsity", "columns"])
    if layers.empty:
        return Placeholder(title, "weights")
    shapes = [shape for shape in dict.fromkeys([*MODEL_OF_SHAPE, *layers["matrix"]]) if shape in set(layers["matrix"])]
    sides = {"time_us": ("gsparse", BLUE), "baseline_us": ("cuBLAS", GREY), "cusparse": ("cuSPARSE", ORANGE)}
    panels = make_panels(len(sparsities), len(PAPER_WIDTHS), height=5, bottom=0.85, one_scale=False)
    for axes, (sparsity, width) in zip(panels, product(sparsities, PAPER_WIDTHS), strict=True):
        shown = layers[(layers["sparsity"] == sparsity) & (layers["columns"] == width)]
        shown = shown.set_index("matrix").reindex(shapes)
        for place, (column, (label, colour)) in enumerate(sides.items()):
            tflops = (2e-6 * shown["rows"] * shown["cols"] * width / shown[column]).to_numpy()
            timed = np.flatnonzero(~np.isnan(tflops))
            if len(timed):
                axes.bar(timed + 0.28 * (place - 1), tflops[timed], 0.28, label=label, color=colour)
        axes.set(title=f"{sparsity:.0%} sparse, N={width}", ylabel="dense TFLOP/s" if width == PAPER_WIDTHS[0] else "")
        axes.set_xticks(range(len(shapes)), shapes, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
        axes.grid(axis="y")
    note = (
        "The weights are M x K, in fp16, and pruned at random. Every side is credited with the 2 M K N operations of "
        "the dense product. Each width has its own scale. "
        f"A missing bar was not timed, or did not verify.{describe_missing(layers, 'weights', 'opt66b')}"
    )
    return render(panels, f"shapes{suffix}", title, note)


@matplotlib.style.context(STYLE, after_reset=True)
def plot_sparsities(rows: pd.DataFrame, suffix: str) -> Exhibit:
    title, layers = "Speed-up against sparsity", select_layers(rows, "weights", "sparsities").dropna(subset="speedup")
    layers = layers[layers["pattern"].isin(["random", "2:4"])]
    # Only shapes that were timed at every point count, so that all means cover the same shapes.
    points = layers.groupby(["pattern", "sparsity", "columns"]).ngroups
    layers = layers[layers.groupby("matrix")["matrix"].transform("size") == points]
    if layers.empty:
        return Placeholder(title, "weights")
    means = (
        layers.assign(limit=layers["baseline_us"] / compute_memory_limit_us(layers), percent=100 * layers["sparsity"])
        .groupby(["pattern", "columns", "percent"], as_index=False)[["speedup", "limit"]]
        .agg(geometric_mean)
    )
    panels = make_panels(1, len(PAPER_WIDTHS), height=3.3, bottom=0.5)
    for axes, width in zip(panels, PAPER_WIDTHS, strict=True):
        shown = means[means["columns"] == width]
        random, two_four = (shown[shown["pattern"] == pattern] for pattern in ("random", "2:4"))
        axes.plot("percent", "speedup", "o-", data=random, color=BLUE, markersize=4, label="random mask")
        axes.plot("percent", "speedup", "D", data=two_four, color=GREEN, markersize=4, label="2:4")
        if random["limit"].count():
            axes.plot("percent", "limit", "k--", data=random, linewidth=1, label="memory limit of the random mask")
        axes.axhline(1, color=GREY, linewidth=1, label="cuBLAS")
        axes.set(title=f"N={width}", xlabel="sparsity, %", ylabel="speed-up over cuBLAS", xticks=range(50, 100, 10))
        axes.grid(axis="y")
        axes.label_outer()
    panels[0].set_ylim(bottom=0)
    no_limit = "No limit is drawn, since the read bandwidth of this GPU is not known."
    note = (
        f"Each point is a geometric mean over {layers['matrix'].nunique()} layer shapes in fp16. "
        f"{describe_memory_limit(layers) if layers['bandwidth_tb_s'].max() > 0 else no_limit} "
        f"{describe_launches(layers)}{describe_missing(layers, 'weights', 'sparsities')}"
    )
    return render(panels, f"sparsity{suffix}", title, note)


@matplotlib.style.context(STYLE, after_reset=True)
def plot_nonzeros(sets: pd.DataFrame, suffix: str) -> Exhibit:
    title = "TFLOP/s against nonzeros"
    rows = sets.dropna(subset="speedup").drop_duplicates(["matrix", "columns"]).query("nnz > 0")
    if rows.empty:
        return Placeholder(title, "collection")
    widths = rows.groupby("columns")
    panels = make_panels(1, widths.ngroups, height=3.3, bottom=0.5, left=0.7)
    sides = {"baseline_us": ("cuSPARSE", ORANGE, "x"), "time_us": ("gsparse", BLUE, "o")}
    for axes, (width, shown) in zip(panels, widths, strict=True):
        for column, (label, colour, marker) in sides.items():
            tflops = 2e-6 * shown["nnz"] * width / shown[column]
            axes.loglog(shown["nnz"], tflops, marker, color=colour, markersize=3, label=label)
        axes.set(title=f"N={width:.0f}", xlabel="nonzeros", ylabel="TFLOP/s")
        axes.xaxis.set_major_formatter(lambda count, _: f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid()
        axes.label_outer()
    note = (
        f"The points are {rows['matrix'].nunique()} sparse matrices in fp32, with warm caches. "
        "A product counts as 2 nnz N operations."
    )
    return render(panels, f"nonzeros{suffix}", title, note)


@matplotlib.style.context(STYLE, after_reset=True)
def plot_boxes() -> Figure:
    """Draw a small matrix with the boxes that the encoder's own partitions cut it into."""
    matrix = generate("mycielskian", order=5)
    plans = (
        (Cut("warp", "rows", 4), Cut("thread", "rows", 1)),
        (Cut("warp", "balanced", 20), Cut("thread", "runs", 3)),
        (Cut("warp", "nonzeros", 20), Cut("thread", "nonzeros", 5)),
    )
    panels = make_panels(1, len(plans), height=3.6, bottom=0.1, left=0.1)
    for axes, (warp, thread) in zip(panels, plans, strict=True):
        _draw_boxes(axes, matrix, warp, thread)
    note = (
        f"The {matrix.nnz} nonzeros of mycielskian5 form one stream in row order. Each plan cuts the stream into a box "
        "for each warp, shown by colour, and cuts those into a box for each thread. A thread's box that continues in "
        "the next row needs the reduction BITMAP. Real boxes are larger."
    )
    return render(panels, "boxes", "A matrix with its boxes", note)


def _draw_boxes(axes: Any, matrix: csr_array, warp: Cut, thread: Cut) -> None:
    warps = divide(np.array([0, matrix.nnz]), matrix.indptr, warp)
    threads = divide(warps, matrix.indptr, thread)
    rows, columns = matrix.tocoo().coords
    # All strokes of one colour form one line, in which a point of NaN lifts the pen.
    colours, lift = (BLUE, ORANGE, GREEN), (np.nan, np.nan)
    bars: dict[str, list] = {colour: [] for colour in colours}
    turns: dict[str, list] = {colour: [] for colour in colours}
    for begin, end in pairwise(threads):
        colour = colours[(np.searchsorted(warps, begin, side="right") - 1) % len(colours)]
        pieces = [(columns[begin:end][rows[begin:end] == row], row) for row in np.unique(rows[begin:end])]
        for piece, row in pieces:
            bars[colour] += [(piece[0] - 0.01, row), (piece[-1], row), lift]
        for (above, row), (below, _) in pairwise(pieces):
            last, first = above[-1], below[0]
            turns[colour] += [(last, row), (last, row + 0.5), (first, row + 0.5), (first, row + 1), lift]
    for colour in colours:
        bar = {"linewidth": 6, "alpha": 0.45, "solid_capstyle": "round"}
        axes.plot(*zip(*bars[colour], strict=True), color=colour, label="a thread's box", **bar)
        axes.plot(*zip(*turns[colour], strict=True), color=colour, linewidth=0.6, label="it goes on in the next row")
    axes.plot(columns, rows, "k.", markersize=4, label="nonzero")
    height, width = matrix.shape
    axes.set(title=f"warp {warp}, thread {thread}", xticks=[], yticks=[], xlim=(-1, width), ylim=(height, -1))
    axes.spines[:].set(visible=True, color="#cccccc")
