"""The paper's exhibits on pruned weights, from all the experiments that time them in the same way."""

import numpy as np
import pandas as pd

from gsparse.evaluation.artifact.canvas import BLUE, GREEN, GREY, ORANGE, finished, panels, styled
from gsparse.evaluation.artifact.exhibits import Exhibit, Gap
from gsparse.evaluation.store.records import TUNED
from gsparse.evaluation.tables.comparison import compared_with, geometric_mean, launch_mode, time_of
from gsparse.evaluation.tables.table import Table, formatted
from gsparse.evaluation.tables.weights import LAUNCH_US, memory_limit_us

UNSTRUCTURED = ("weights", "opt66b", "sparsities")
WIDTHS = [8, 32, 64]  # GeneralSparse's
LAYERS = {
    "Llama-3.1-8B": ["4096x4096", "28672x4096", "4096x14336"],
    "OPT-30B": ["21504x7168", "7168x7168", "28672x7168", "7168x28672"],
    "OPT-66B": ["27648x9216", "9216x9216", "36864x9216", "9216x36864"],
}
MODEL_OF = {shape: model for model, shapes in LAYERS.items() for shape in shapes}
RIVALS = {"cusparse": "cuSPARSE", "cusparse_blocked_ell": "Blocked-ELL"}


def weight_rows(rows: pd.DataFrame, *experiments: str) -> pd.DataFrame:
    """Ours, each with its model, its speed-up over cuBLAS and the other libraries' times."""
    alike = rows["experiment"].isin(experiments) & rows["cold"] & (rows["layout"] == "column")
    rows = rows[alike & (rows["precision"] == "fp16") & rows["columns"].isin(WIDTHS)]
    compared = compared_with("cublas", rows).assign(**{name: time_of(name, rows) for name in RIVALS})
    own = compared[compared["contender"] == TUNED]
    return own.assign(model=own["matrix"].map(MODEL_OF).fillna("other"), time_us=own["time_us"].where(own["verified"]))


def unmeasured(rows: pd.DataFrame, *experiments: str) -> str:
    absent = [name for name in experiments if name not in set(rows["experiment"])]
    return f" Not measured, and so left out: the rows of {' and '.join(absent)}." if absent else ""


def pruning_table(rows: pd.DataFrame) -> Exhibit:
    title, own = "Pruned weights by method and sparsity", weight_rows(rows, *UNSTRUCTURED)
    if own.empty:
        return Gap(title, "weights")
    note = (
        f"{method_of(own)} An empty cell was not timed. Only those algorithms of cuSPARSE count that keep to the error "
        "bound, and in fp16 most do not. Wider batches, at which cuBLAS can win, are in the tables of the experiment "
        f"weights.{unmeasured(own, *UNSTRUCTURED)}"
    )
    return Table("pruning", title, note, speedups(own, {"model": "", "pattern": "", "sparsity": ".0%"}, "cusparse"))


def block_table(rows: pd.DataFrame) -> Exhibit:
    title, own = "Pruned weights by block size", weight_rows(rows, "blocks")
    if own.empty:
        return Gap(title, "blocks")
    single = (
        weight_rows(rows, "weights")
        .query("pattern == 'magnitude'")
        .merge(own[["matrix", "sparsity"]].drop_duplicates())
    )
    both = pd.concat([single.assign(block="1x1"), own.assign(block=own["pattern"].str.removeprefix("block_"))])
    note = (
        f"{method_of(both)} Blocks are pruned by their mean magnitude. Blocked-ELL is cuSPARSE's format for them; "
        "where it is slower than dense cuBLAS, the speed-up over cuBLAS is the one that counts."
    )
    return Table("blocks", title, note, speedups(both, {"block": "", "sparsity": ".0%"}, "cusparse_blocked_ell"))


def method_of(own: pd.DataFrame) -> str:
    return (
        "Speed-up over each library in fp16 with cold caches: geometric means over the layer shapes on which both "
        "sides verified. The worst is the least speed-up over cuBLAS of one shape at one width; a case is lacking if "
        "either has no verified time. "
        f"Dependent launch: {launch_mode(own['dependent_launch'])}."
    )


def speedups(own: pd.DataFrame, lines: dict[str, str], rival: str) -> pd.DataFrame:
    ratios = {"cuBLAS": own["speedup"], RIVALS[rival]: own[rival] / own["time_us"]}
    means = {
        f"{name} N={width}": ratio.where(own["columns"] == width) for name, ratio in ratios.items() for width in WIDTHS
    }
    timed = {heading: ratio for heading, ratio in means.items() if ratio.notna().any()}
    grid = (
        own.assign(**timed, lacking=own["speedup"].isna())
        .groupby(list(lines), as_index=False)
        .agg(
            shapes=("matrix", "nunique"),
            **{heading: (heading, geometric_mean) for heading in timed},
            worst=("speedup", "min"),
            lacking=("lacking", "sum"),
        )
    )
    return formatted(grid, {**lines, "shapes": "d", **dict.fromkeys([*timed, "worst"], ".2f"), "lacking": "d"})


@styled
def shape_figure(rows: pd.DataFrame, suffix: str) -> Exhibit:
    title, sparsities = "TFLOP/s by layer shape", (0.7, 0.9)
    own = weight_rows(rows, "weights", "opt66b").query("pattern == 'random'")
    own = own[own["sparsity"].isin(sparsities)].drop_duplicates(["matrix", "sparsity", "columns"])
    if own.empty:
        return Gap(title, "weights")
    shapes = [shape for shape in dict.fromkeys([*MODEL_OF, *own["matrix"]]) if shape in set(own["matrix"])]
    sides = {"time_us": ("gsparse", BLUE), "baseline_us": ("cuBLAS", GREY), "cusparse": ("cuSPARSE", ORANGE)}
    axes = panels(len(sparsities), len(WIDTHS), height=5, below=0.85, one_scale=False)
    cases = [(sparsity, width) for sparsity in sparsities for width in WIDTHS]
    for each, (sparsity, width) in zip(axes, cases, strict=True):
        shown = own[(own["sparsity"] == sparsity) & (own["columns"] == width)].set_index("matrix").reindex(shapes)
        for place, (column, (label, colour)) in enumerate(sides.items()):
            tflops = (2e-6 * shown["rows"] * shown["cols"] * width / shown[column]).to_numpy()
            timed = np.flatnonzero(~np.isnan(tflops))
            if len(timed):
                each.bar(timed + 0.28 * (place - 1), tflops[timed], 0.28, label=label, color=colour)
        each.set(title=f"{sparsity:.0%} sparse, N={width}", ylabel="dense TFLOP/s" if width == WIDTHS[0] else "")
        each.set_xticks(range(len(shapes)), shapes, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
        each.grid(axis="y")
    note = (
        "Randomly pruned weights of M x K in fp16. Every side is credited with the 2 M K N operations of the dense "
        "product. Each width has its own scale. "
        f"A missing bar was not timed, or did not verify.{unmeasured(own, 'weights', 'opt66b')}"
    )
    return finished(axes, f"shapes{suffix}", title, note)


@styled
def sparsity_figure(rows: pd.DataFrame, suffix: str) -> Exhibit:
    title, own = "Speed-up against sparsity", weight_rows(rows, "weights", "sparsities").dropna(subset="speedup")
    own = own[own["pattern"].isin(["random", "2:4"])]
    points = own.groupby(["pattern", "sparsity", "columns"]).ngroups
    own = own[own.groupby("matrix")["matrix"].transform("size") == points]  # so that all points are means of the same
    if own.empty:
        return Gap(title, "weights")
    means = (
        own.assign(limit=own["baseline_us"] / memory_limit_us(own), percent=100 * own["sparsity"])
        .groupby(["pattern", "columns", "percent"], as_index=False)[["speedup", "limit"]]
        .agg(geometric_mean)
    )
    axes = panels(1, len(WIDTHS), height=3.3, below=0.5)
    for each, width in zip(axes, WIDTHS, strict=True):
        shown = means[means["columns"] == width]
        random, two_four = (shown[shown["pattern"] == pattern] for pattern in ("random", "2:4"))
        each.plot("percent", "speedup", "o-", data=random, color=BLUE, markersize=4, label="random mask")
        each.plot("percent", "speedup", "D", data=two_four, color=GREEN, markersize=4, label="2:4")
        if random["limit"].notna().any():
            each.plot("percent", "limit", "k--", data=random, linewidth=1, label="memory limit of the random mask")
        each.axhline(1, color=GREY, linewidth=1, label="cuBLAS")
        each.set(title=f"N={width}", xlabel="sparsity, %", ylabel="speed-up over cuBLAS", xticks=range(50, 100, 10))
        each.grid(axis="y")
        each.label_outer()
    axes[0].set_ylim(bottom=0)
    bandwidth = own["bandwidth_tb_s"].max()
    limit = f"The limit is {LAUNCH_US:g} us plus the time to read the stored bytes, B and C once at {bandwidth:g} TB/s."
    note = (
        f"Geometric means over {own['matrix'].nunique()} layer shapes in fp16. "
        f"{limit if bandwidth > 0 else 'No limit is drawn: the read bandwidth of this GPU is not known.'} "
        f"Dependent launch: {launch_mode(own['dependent_launch'])}.{unmeasured(own, 'weights', 'sparsities')}"
    )
    return finished(axes, f"sparsity{suffix}", title, note)
