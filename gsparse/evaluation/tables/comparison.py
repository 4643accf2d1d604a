"""Speed-ups over a baseline, and the tables that every timed experiment has."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from gsparse.evaluation.experiments.cases import RIVALS
from gsparse.evaluation.store.records import KEY
from gsparse.evaluation.tables.table import Table, formatted

SAME_PROBLEM = [name for name in KEY if name != "contender"]


def time_of(contender: str, rows: pd.DataFrame) -> pd.Series:
    """For each row, the time that `contender` took for the same problem, if its result was right.

    A quantised row meets a baseline in the precision of its B.
    """
    times = rows[(rows["contender"] == contender) & rows["verified"]]
    if contender in RIVALS:
        rows = rows.assign(precision=dense_precision(rows), b_precision="")
    return rows[SAME_PROBLEM].merge(times, how="left", on=SAME_PROBLEM)["time_us"].set_axis(rows.index)


def dense_precision(rows: pd.DataFrame) -> pd.Series:
    return rows["b_precision"].where(rows["b_precision"] != "", rows["precision"])


def nearest(contender: str, rows: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """For each row, the id and time of `contender`'s verified row for that problem, from its own experiment if any."""
    offers = others[(others["contender"] == contender) & others["verified"]]
    keys = [name for name in SAME_PROBLEM if name != "experiment"]
    pairs = rows[keys].assign(row=rows.index, own=rows["experiment"]).merge(offers, on=keys)
    ranked = pairs.assign(foreign=pairs["own"] != pairs["experiment"]).sort_values(["foreign", "experiment"])
    return ranked.drop_duplicates("row").set_index("row")[["id", "time_us"]].reindex(rows.index)


def compared_with(baseline: str, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows, each with the baseline's time and its own speed-up. A row that failed has no speed-up."""
    baseline_us = time_of(baseline, rows)
    return rows.assign(baseline_us=baseline_us, speedup=baseline_us / rows["time_us"].where(rows["verified"]))


def ours(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["contender"].isin(RIVALS)]


def geometric_mean(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def by_width(rows: pd.DataFrame, lines: Mapping[str, str], value: str = "speedup", spec: str = ".2f") -> pd.DataFrame:
    """The geometric means of a value, with a column for each width."""
    means = rows.dropna(subset=value).groupby([*lines, "columns"], as_index=False).agg(mean=(value, geometric_mean))
    grid = means.pivot(index=list(lines), columns="columns", values="mean").rename(columns="N={:.0f}".format)
    return formatted(grid.reset_index(), {**lines, **dict.fromkeys(grid.columns, spec)})


def launch_mode(flags: pd.Series) -> str:
    return "on" if flags.all() else "mixed" if flags.any() else "off"


def summarised(rows: pd.DataFrame, groups: Mapping[str, str]) -> pd.DataFrame:
    """One line for each group of compared rows."""
    flagged = rows.assign(lost=rows["speedup"] < 1, failed=~rows["verified"], lacking=rows["speedup"].isna())
    return flagged.groupby(list(groups), as_index=False).agg(
        matrices=("speedup", "count"),
        lacking=("lacking", "sum"),
        mean=("speedup", geometric_mean),
        worst=("speedup", "min"),
        best=("speedup", "max"),
        losses=("lost", "sum"),
        failures=("failed", "sum"),
        dependent_launch=("dependent_launch", launch_mode),
    )


SUMMARY = {
    "matrices": "d",
    "mean": ".2f",
    "worst": ".2f",
    "best": ".2f",
    "losses": "d",
    "failures": "d",
    "dependent_launch": "",
}
SUMMARY_NOTE = "The mean is geometric, over the matrices on which both sides verified. A loss is a speed-up below 1."


def preparation_table(rows: pd.DataFrame, groups: Mapping[str, str], baseline: str) -> Table:
    prepared = rows.dropna(subset=["speedup", "prepare_s"])
    saved_us = prepared["baseline_us"] - prepared["time_us"]
    calls = np.ceil(prepared["prepare_s"] * 1e6 / saved_us.where(saved_us > 0))
    lines = (
        prepared.assign(calls=calls, never=calls.isna())
        .groupby(list(groups), as_index=False)
        .agg(
            median_seconds=("prepare_s", "median"),
            most_seconds=("prepare_s", "max"),
            median_calls_to_repay=("calls", "median"),
            never_repaid=("never", "sum"),
        )
    )
    formats = {"median_seconds": ".2f", "most_seconds": ".2f", "median_calls_to_repay": ".0f", "never_repaid": "d"}
    note = (
        "Seconds to plan, encode, verify and time all candidates; kernels already in the cache cost no compile time. "
        f"The calls are those after which the time saved against {baseline} equals them, where any is saved."
    )
    return Table("preparation", "Preparation", note, formatted(lines, {**groups, **formats}))


def failure_table(rows: pd.DataFrame) -> Table:
    pruning = {"pattern": "", "sparsity": ".0%"} if (rows["pattern"] != "").any() else {}
    width = {"columns": ".0f"} if rows["columns"].any() else {}  # a sparse B has none
    formats = {"matrix": "", **pruning, "precision": "", **width, "contender": "", "failure": ""}
    cells = formatted(rows[~rows["verified"]], formats)
    return Table("failures", "Failures", "These rows count in no mean.", cells, headline=True)
