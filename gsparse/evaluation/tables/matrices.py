"""The tables for sparse matrices times a dense B, whose baseline is cuSPARSE."""

import math

import numpy as np
import pandas as pd

from gsparse.evaluation.experiments.config import load_suite
from gsparse.evaluation.store.records import COLD_COMPILE, FIRST_COMPILE, SAMPLED, TUNED
from gsparse.evaluation.tables.search import tabulate_ablation, tabulate_accuracy, tabulate_searches, tabulate_winners
from gsparse.evaluation.tables.speedups import (
    LACKING_NOTE,
    MEAN_NOTE,
    SPREAD,
    STATISTICS,
    Statistic,
    compare,
    compute_speedups,
    count_missing,
    find_in_any_experiment,
    find_times,
    geometric_mean,
    is_ours,
    summarise,
    tabulate_preparation,
)
from gsparse.evaluation.tables.table import Exhibit, Placeholder, Table, format_cells

GROUPS = ("precision", "columns", "contender")
SIXTEEN_BITS = ("fp16", "bf16")
HISTOGRAM_BINS = {"below 1": 0, "1 to 1.5": 1, "1.5 to 2": 1.5, "2 to 3": 2, "3 to 5": 3, "5 or more": 5}


def tabulate_matrices(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """Return an experiment's tables. Full searches and baselines may come from any experiment in `all_rows`."""
    ours = compare(rows, "cusparse").assign(default_us=find_times("cusparse_default", rows))[is_ours(rows)]
    return [
        *([_tabulate_speedup(ours)] if (rows["contender"] == "cusparse").any() else []),
        _tabulate_sixteen_bits(ours, rows),
        *tabulate_accuracy(rows, all_rows, candidates),
        *tabulate_ablation(rows, all_rows, candidates),
        *tabulate_winners(rows, candidates),
        tabulate_searches(ours, candidates),
        tabulate_preparation(ours, GROUPS, "cuSPARSE"),
        _tabulate_each_matrix(ours[ours["contender"] != SAMPLED]),
    ]


def _tabulate_speedup(rows: pd.DataFrame) -> Table:
    cells = summarise(
        rows.assign(over_default=compute_speedups(rows, rows["default_us"])),
        GROUPS,
        *STATISTICS,
        mean_over_default=Statistic("over_default", geometric_mean),
        lacking_there=Statistic("over_default", count_missing, ".0f"),
    )
    note = f"{MEAN_NOTE} {LACKING_NOTE} The last two columns compare with cuSPARSE's default algorithm."
    if rows["precision"].isin(SIXTEEN_BITS).any():
        note += " In 16 bits, often only cuSPARSE's slow algorithms meet the error bound, which inflates the mean."
    return Table("speedup", "Speed-up over cuSPARSE at its best", note, cells, headline=True)


def _tabulate_sixteen_bits(ours: pd.DataFrame, rows: pd.DataFrame) -> Table:
    """Compare with cuSPARSE in fp32 too, since its few 16-bit algorithms that verify can be very slow."""
    narrow = ours[ours["precision"].isin(SIXTEEN_BITS)]
    fp32_us = find_in_any_experiment("cusparse", narrow.assign(precision="fp32"), rows)["time_us"]
    over_either = compute_speedups(narrow, np.fmin(fp32_us, narrow["baseline_us"]))
    compared = narrow.assign(over_16_bits=narrow["speedup"], speedup=over_either)[fp32_us.notna()]
    median = Statistic("over_16_bits", "median")
    cells = summarise(compared, GROUPS, "matrices", "mean", "worst", "best", median_in_16_bits=median)
    note = (
        "The baseline is the faster of cuSPARSE's times in the same precision and in fp32, where values take twice "
        "the bytes. The last column is the median speed-up over cuSPARSE in the same precision."
    )
    return Table("either_precision", "16-bit speed-up over cuSPARSE in either precision", note, cells, headline=True)


def _tabulate_each_matrix(rows: pd.DataFrame) -> Table:
    rows = rows.rename(columns={"baseline_us": "cuSPARSE_us"})
    times = {name: ".2f" for name in ("time_us", "cuSPARSE_us", "default_us", "speedup") if rows[name].count()}
    cells = format_cells(rows, "matrix", "nnz", *GROUPS, "strategy", **times)
    return Table("matrices", "Each matrix", "Times are in microseconds per call.", cells)


def tabulate_compile_cost(rows: pd.DataFrame) -> Table:
    """Return the time and memory that `gsparse.compile` takes as a matrix grows."""
    rows = rows[rows["verified"]].sort_values(["contender", "nnz"])
    lines = rows.assign(
        empty_caches=rows["contender"].map({COLD_COMPILE: "gsparse", FIRST_COMPILE: "gsparse, CuPy"}),
        seconds=rows["prepare_s"],
        seconds_again=rows["again_s"],
        device_MB=rows["peak_device_bytes"] / 1e6,
        host_MB=rows["peak_host_bytes"] / 1e6,
        kept_MB=rows["bytes"] / 1e6,
    )
    costs = {"seconds": ".2f", "seconds_again": ".2f", "device_MB": ".0f", "host_MB": ".0f", "kept_MB": ".0f"}
    note = (
        "Each row times gsparse.compile on a SciPy matrix at the default effort, in a new process that has opened the "
        "GPU, and then the same call again. Device and host memory are the first call's peaks in CuPy's pool and in "
        "the process, without the matrix itself and the compilers. The last column is what the operator keeps."
    )
    cells = format_cells(lines, "matrix", "nnz", "precision", "columns", "empty_caches", **costs)
    return Table("growth", "The cost of compiling", note, cells, headline=True)


def select_matrix_sets(rows: pd.DataFrame) -> pd.DataFrame:
    """Return gsparse's fp32 rows with their speed-ups, once for each of the paper's sets that holds their matrix."""
    rows = rows[(rows["precision"] == "fp32") & (rows["layout"] == "row") & ~rows["cold"]]
    ours = compare(rows, "cusparse")[rows["contender"] == TUNED]
    collection, suite = ours[ours["experiment"] == "collection"], load_suite("collection")
    is_public = collection["matrix"].isin([*(name.partition("/")[2] for name in suite.suitesparse), *suite.generators])
    sets = {
        "collection": collection[:0] if is_public.all() else collection,
        "collection: downloaded or generated": collection[is_public],
        "SuiteSparse sample": ours[ours["experiment"] == "suitesparse"],
    }
    return pd.concat([members.assign(set=name) for name, members in sets.items()], ignore_index=True)


def tabulate_matrix_sets(sets: pd.DataFrame) -> Exhibit:
    title = "Speed-up over cuSPARSE at its best"
    if sets.empty:
        return Placeholder(title, "collection")
    note = (
        f"All products are in fp32, with warm caches. {MEAN_NOTE} The matrices that are downloaded or generated need "
        "only the network; the rest of the collection needs GSPARSE_DATA."
    )
    cells = summarise(sets, ["set", "columns"], "matrices", *SPREAD, "failures", "dependent_launch")
    return Table("collection", title, note, cells)


def tabulate_histogram(sets: pd.DataFrame) -> Exhibit:
    title = "Histogram of the speed-up over cuSPARSE"
    if sets.empty:
        return Placeholder(title, "collection")
    bins = pd.cut(sets["speedup"], [*HISTOGRAM_BINS.values(), math.inf], right=False, labels=list(HISTOGRAM_BINS))
    counts = {name: Statistic(name, "sum", "d") for name in HISTOGRAM_BINS}
    cells = summarise(sets.join(pd.get_dummies(bins)), ["set", "columns"], **counts, lacking="lacking")
    note = (
        "Each cell counts the matrices whose fp32 speed-up lies in that range. "
        '"Lacking" counts those on which either side has no verified time.'
    )
    return Table("histogram", title, note, cells)
