"""The tables for sparse matrices, whose baseline is cuSPARSE."""

import numpy as np
import pandas as pd

from gsparse.evaluation.store.records import SAMPLED
from gsparse.evaluation.tables.comparison import (
    SUMMARY,
    SUMMARY_NOTE,
    compared_with,
    geometric_mean,
    nearest,
    ours,
    preparation_table,
    summarised,
    time_of,
)
from gsparse.evaluation.tables.planner import ablation_tables, accuracy_tables, search_table, winner_tables
from gsparse.evaluation.tables.table import Table, formatted

GROUPS = {"precision": "", "columns": ".0f", "contender": ""}
NARROW = ("fp16", "bf16")


def matrix_tables(rows: pd.DataFrame, folder_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """`folder_rows` are those of all experiments, which lend each other full searches and baselines."""
    compared = ours(compared_with("cusparse", rows).assign(default_us=time_of("cusparse_default", rows)))
    return [
        *([speedup_table(compared)] if (rows["contender"] == "cusparse").any() else []),
        narrow_table(compared, rows),
        *accuracy_tables(rows, folder_rows, candidates),
        *ablation_tables(rows, folder_rows, candidates),
        *winner_tables(rows, candidates),
        search_table(compared, candidates),
        preparation_table(compared, GROUPS, "cuSPARSE"),
        detail_table(compared[compared["contender"] != SAMPLED]),
    ]


def speedup_table(rows: pd.DataFrame) -> Table:
    over_default = rows.assign(ratio=rows["default_us"] / rows["time_us"].where(rows["verified"]))
    means = over_default.groupby(list(GROUPS), as_index=False).agg(
        mean_over_default=("ratio", geometric_mean), lacking_there=("ratio", lambda ratios: ratios.isna().sum())
    )
    formats = {**GROUPS, "matrices": "d", "lacking": "d", **SUMMARY, "mean_over_default": ".2f", "lacking_there": ".0f"}
    cells = formatted(summarised(rows, GROUPS).merge(means), formats)
    note = (
        f"{SUMMARY_NOTE} A matrix is lacking if either side has no verified time; failures are gsparse's. "
        "The last two columns compare with cuSPARSE's default algorithm."
    )
    if rows["precision"].isin(NARROW).any():
        note += " In 16 bits, only slow algorithms of cuSPARSE may keep to the error bound, which inflates the mean."
    return Table("speedup", "Speed-up over cuSPARSE at its best", note, cells, headline=True)


def narrow_table(compared: pd.DataFrame, rows: pd.DataFrame) -> Table:
    """In 16 bits, the few algorithms of cuSPARSE that verify can be so slow that a mean over them says little."""
    narrow = compared[compared["precision"].isin(NARROW)]
    wide_us = nearest("cusparse", narrow.assign(precision="fp32"), rows)["time_us"]
    either = narrow.assign(ratio=np.fmin(wide_us, narrow["baseline_us"]) / narrow["time_us"].where(narrow["verified"]))
    lines = (
        either[wide_us.notna()]
        .groupby(list(GROUPS), as_index=False)
        .agg(
            matrices=("ratio", "count"),
            mean=("ratio", geometric_mean),
            worst=("ratio", "min"),
            best=("ratio", "max"),
            median_in_16_bits=("speedup", "median"),
        )
    )
    formats = {**GROUPS, "matrices": "d", **dict.fromkeys(["mean", "worst", "best", "median_in_16_bits"], ".2f")}
    note = (
        "The baseline is the faster of cuSPARSE's times in the same precision and in fp32, where values take twice "
        "the bytes. The last column is the median speed-up over the former alone."
    )
    title = "16-bit speed-up over cuSPARSE in either precision"
    return Table("either_precision", title, note, formatted(lines, formats), headline=True)


def detail_table(rows: pd.DataFrame) -> Table:
    named = rows.rename(columns={"baseline_us": "cuSPARSE_us", "speedup": "speed-up"})
    times = {"time_us": ".2f", "cuSPARSE_us": ".2f", "default_us": ".2f", "speed-up": ".2f"}
    times = {name: spec for name, spec in times.items() if named[name].notna().any()}
    cells = formatted(named, {"matrix": "", "nnz": ".0f", **GROUPS, "strategy": "", **times})
    return Table("matrices", "Each matrix", "Microseconds per call.", cells)
