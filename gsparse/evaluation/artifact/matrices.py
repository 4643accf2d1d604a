"""The paper's exhibits on sparse matrices."""

import math

import pandas as pd

from gsparse.evaluation.artifact.canvas import BLUE, ORANGE, finished, panels, styled
from gsparse.evaluation.artifact.exhibits import Exhibit, Gap
from gsparse.evaluation.experiments.config import load_suite
from gsparse.evaluation.store.records import TUNED
from gsparse.evaluation.tables.comparison import SUMMARY, SUMMARY_NOTE, compared_with, summarised
from gsparse.evaluation.tables.table import Table, formatted

WHOLE, PUBLIC, SAMPLE = "collection", "collection: downloaded or generated", "SuiteSparse sample"
SETS = {"set": "", "columns": ".0f"}
BINS = {"below 1": 0, "1 to 1.5": 1, "1.5 to 2": 1.5, "2 to 3": 2, "3 to 5": 3, "5 or more": 5}


def matrix_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Ours in fp32 with their speed-up, once for each set that holds their matrix."""
    rows = rows[(rows["precision"] == "fp32") & (rows["layout"] == "row") & ~rows["cold"]]
    own = compared_with("cusparse", rows)[rows["contender"] == TUNED]
    whole, suite = own[own["experiment"] == "collection"], load_suite("collection")
    public = whole["matrix"].isin([*(name.partition("/")[2] for name in suite.suitesparse), *suite.generators])
    sample = own[own["experiment"] == "suitesparse"]
    sets = {WHOLE: whole[:0] if public.all() else whole, PUBLIC: whole[public], SAMPLE: sample}
    return pd.concat([members.assign(set=name) for name, members in sets.items()], ignore_index=True)


def means_table(rows: pd.DataFrame) -> Exhibit:
    title, own = "Speed-up over cuSPARSE at its best", matrix_rows(rows)
    if own.empty:
        return Gap(title, "collection")
    note = (
        f"In fp32 with warm caches. {SUMMARY_NOTE} The matrices that are downloaded or generated need only the "
        "network; the rest of the collection needs GSPARSE_DATA."
    )
    return Table("collection", title, note, formatted(summarised(own, SETS), SETS | SUMMARY))


def histogram_table(rows: pd.DataFrame) -> Exhibit:
    title, own = "Histogram of the speed-up over cuSPARSE", matrix_rows(rows)
    if own.empty:
        return Gap(title, "collection")
    bins = pd.cut(own["speedup"], [*BINS.values(), math.inf], right=False, labels=list(BINS))
    flags = own[list(SETS)].join(pd.get_dummies(bins)).assign(lacking=own["speedup"].isna())
    counts = flags.groupby(list(SETS), as_index=False).sum()
    note = "The number of matrices in each range, in fp32. A matrix is lacking if either side has no verified time."
    return Table("histogram", title, note, formatted(counts, SETS | dict.fromkeys([*BINS, "lacking"], "d")))


@styled
def nonzeros_figure(rows: pd.DataFrame, suffix: str) -> Exhibit:
    title = "TFLOP/s against nonzeros"
    own = matrix_rows(rows).dropna(subset="speedup").drop_duplicates(["matrix", "columns"]).query("nnz > 0")
    if own.empty:
        return Gap(title, "collection")
    widths = own.groupby("columns")
    axes = panels(1, widths.ngroups, height=3.3, below=0.5, left=0.7)
    sides = {"baseline_us": ("cuSPARSE", ORANGE, "x"), "time_us": ("gsparse", BLUE, "o")}
    for each, (width, shown) in zip(axes, widths, strict=True):
        for column, (label, colour, marker) in sides.items():
            tflops = 2e-6 * shown["nnz"] * width / shown[column]
            each.loglog(shown["nnz"], tflops, marker, color=colour, markersize=3, label=label)
        each.set(title=f"N={width:.0f}", xlabel="nonzeros", ylabel="TFLOP/s")
        each.xaxis.set_major_formatter(lambda count, _: f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k")
        each.yaxis.set_major_formatter("{x:g}")
        each.minorticks_off()
        each.grid()
        each.label_outer()
    note = f"{own['matrix'].nunique()} sparse matrices in fp32 with warm caches. A product counts 2 nnz N operations."
    return finished(axes, f"nonzeros{suffix}", title, note)
