"""The tables for products of two sparse matrices, and the summary of all three operators."""

import pandas as pd

from gsparse.evaluation.store.records import REPEATED, REUSE, TUNED
from gsparse.evaluation.tables.comparison import (
    SUMMARY_NOTE,
    compared_with,
    geometric_mean,
    ours,
    preparation_table,
    summarised,
)
from gsparse.evaluation.tables.table import Table, formatted

MOST_PRODUCTS = 10**9  # a larger case counts in no mean, since on most GPUs one side or both cannot finish it
COLLECTION = "collection"  # the experiment that lends the summary its SpMV and SpMM
GROUPS = {"precision": "", "contender": ""}
SPREAD = {"matrices": "d", "lacking": "d", "mean": ".2f", "worst": ".2f", "best": ".2f", "losses": "d"}
METHOD = (
    "A A, or A A^T where A is not square, for the matrices with at most 10^9 products. Both sides are timed by the "
    "wall clock, from operands on the device to a finished result."
)


def spgemm_tables(rows: pd.DataFrame, compiles: pd.DataFrame, folder_rows: pd.DataFrame) -> list[Table]:
    rows = rows.assign(products=rows.groupby("matrix")["products"].transform("max"))  # a crash leaves a row none
    is_large = rows["products"] > MOST_PRODUCTS
    is_repeated = rows["contender"].str.endswith(REPEATED) | (rows["contender"] == REUSE)
    single = against("cusparse", rows[~is_large & ~is_repeated])
    repeated = against(REUSE, rows[~is_large & is_repeated])
    return [
        speedup_table("speedup", "Speed-up over cuSPARSE's fastest algorithm, symbolic phase included", single),
        speedup_table("repeated", "Repeated products: speed-up over cuSPARSE's reuse interface", repeated),
        operators_table(single, folder_rows),
        larger_table(rows[is_large]),
        compilation_table(compiles),
        preparation_table(single, GROUPS, "cuSPARSE"),
        detail_table("matrices", "Each matrix", single),
        detail_table("repeated_matrices", "Each matrix, repeated", repeated),
    ]


def against(baseline: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Our rows, each with the baseline's time and its algorithm."""
    theirs = rows.loc[rows["contender"] == baseline, ["matrix", "precision", "plan"]]
    algorithms = theirs.rename(columns={"plan": "algorithm"})
    return ours(compared_with(baseline, rows)).merge(algorithms, how="left", on=["matrix", "precision"])


def speedup_table(name: str, title: str, rows: pd.DataFrame) -> Table:
    note = f"{METHOD} {SUMMARY_NOTE} A matrix is lacking if either side has no verified time; failures are gsparse's."
    return Table(name, title, note, formatted(summarised(rows, GROUPS), {**GROUPS, **SPREAD, "failures": "d"}), True)


def operators_table(single: pd.DataFrame, folder_rows: pd.DataFrame) -> Table:
    """Empty unless the folder holds all three for this GPU."""
    alike = folder_rows["gpu"].isin(single["gpu"]) & (folder_rows["layout"] == "row") & ~folder_rows["cold"]
    dense = compared_with("cusparse", folder_rows[alike & (folder_rows["experiment"] == COLLECTION)])
    parts = {"SpMV": dense[dense["columns"] == 1], "SpMM": dense[dense["columns"] > 1], "SpGEMM": single}
    ratios = {
        name: part.loc[(part["contender"] == TUNED) & (part["precision"] == "fp32"), "speedup"].dropna()
        for name, part in parts.items()
    }
    lines = []
    if all(map(len, ratios.values())):
        means = {name: geometric_mean(each) for name, each in ratios.items()}
        means["all three"] = geometric_mean(pd.Series(means))
        ratios["all three"] = pd.concat(ratios.values())
        lines = [
            (name, len(each), means[name], each.min(), each.max(), (each < 1).sum()) for name, each in ratios.items()
        ]
    formats = {"operator": "", "cases": "d", "mean": ".2f", "worst": ".2f", "best": ".2f", "losses": "d"}
    note = (
        f"Speed-up over cuSPARSE at its best in fp32. SpMV and SpMM are the rows of the experiment {COLLECTION} with "
        "one column and with more. Means are geometric, and the last gives each operator the same weight."
    )
    cells = formatted(pd.DataFrame(lines, columns=list(formats)), formats)
    return Table("operators", "The three operators", note, cells, headline=True)


def larger_table(rows: pd.DataFrame) -> Table:
    times = (rows["time_us"] / 1e3).map("{:.1f} ms".format).astype(str)
    algorithms = (", " + rows["plan"]).mask(rows.index.isin(ours(rows).index), "")
    lines = rows.assign(outcome=(times + algorithms).where(rows["verified"], rows["failure"]))
    cells = formatted(lines, {"matrix": "", "products": ".0f", "entries": ".0f", **GROUPS, "outcome": ""})
    return Table("larger", "Matrices with more than 10^9 products", "These count in no mean.", cells, headline=True)


def compilation_table(rows: pd.DataFrame) -> Table:
    verified = rows[rows["verified"]]
    lines = verified.assign(seconds=verified["prepare_s"], seconds_again=verified["again_s"])
    formats = {"matrix": "", "products": ".0f", **GROUPS, "seconds": ".2f", "seconds_again": ".4f"}
    note = (
        "gsparse.spgemm on operands that lie on the device, in a new process whose cache is empty; and the same call "
        "again. The difference is compilation, which no other table counts."
    )
    return Table("compilation", "The cost of compiling", note, formatted(lines, formats), headline=True)


def detail_table(name: str, title: str, rows: pd.DataFrame) -> Table:
    named = rows.rename(columns={"baseline_us": "cuSPARSE_us", "speedup": "speed-up"})
    sizes = {"matrix": "", "nnz": ".0f", "products": ".0f", "entries": ".0f"}
    times = {"time_us": ".1f", "cuSPARSE_us": ".1f", "algorithm": "", "speed-up": ".2f"}
    return Table(name, title, "Microseconds per product.", formatted(named, {**sizes, **GROUPS, **times}))
