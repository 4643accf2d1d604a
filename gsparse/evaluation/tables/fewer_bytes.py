"""The tables that only quantised weights and sparse activations have."""

from collections.abc import Mapping

import pandas as pd

from gsparse.evaluation.store.records import ACTIVATIONS
from gsparse.evaluation.tables.comparison import SUMMARY_NOTE, geometric_mean, summarised
from gsparse.evaluation.tables.table import Table, formatted


def quantised_tables(own: pd.DataFrame, dense: pd.DataFrame, lines: Mapping[str, str]) -> list[Table]:
    """`dense` holds the rows of the baselines that quantise, but do not prune."""
    return [dense_int4_table(own, dense, lines), error_table(pd.concat([own, dense]), lines)]


def dense_int4_table(own: pd.DataFrame, dense: pd.DataFrame, lines: Mapping[str, str]) -> Table:
    fastest = dense[dense["verified"]].groupby(["matrix", "columns"], as_index=False).agg(dense_us=("time_us", "min"))
    pairs = own[own["verified"]].merge(fastest, on=["matrix", "columns"])
    groups = {**lines, "columns": ".0f"}
    summary = summarised(pairs.assign(speedup=pairs["dense_us"] / pairs["time_us"]), groups)
    formats = {**groups, "matrices": "d", "mean": ".2f", "worst": ".2f", "best": ".2f", "losses": "d"}
    title = "Speed-up over PyTorch's dense int4 product"
    return Table("quantised_dense_int4", title, SUMMARY_NOTE, formatted(summary, formats))


def error_table(rows: pd.DataFrame, lines: Mapping[str, str]) -> Table:
    shapes = rows.dropna(subset="quantisation_error").drop_duplicates([*lines, "matrix"])
    errors = shapes.groupby(list(lines), as_index=False).agg(
        mean=("quantisation_error", "mean"), most=("quantisation_error", "max")
    )
    note = (
        "How far rounding moves the weights that pruning has left, as a share of their Frobenius norm. "
        "Kernels are verified against the rounded weights."
    )
    cells = formatted(errors, {**lines, "mean": ".2%", "most": ".2%"})
    return Table("quantised_error", "Quantisation error", note, cells, headline=True)


def share_read(rows: pd.DataFrame) -> pd.Series:
    """The expected share of the weights that some column of B needs, if their zeros lie at independent places."""
    return (1 - rows["sparsity"] ** rows["columns"]).where(rows["pattern"] == ACTIVATIONS, 1.0)


def fade_table(own: pd.DataFrame) -> Table:
    rows = own[own["pattern"] == ACTIVATIONS]
    groups = {"precision": "", "contender": "", "sparsity": ".0%", "columns": ".0f"}
    limits = rows.assign(read=share_read(rows)).groupby(list(groups), as_index=False).agg(read=("read", geometric_mean))
    lines = summarised(rows, groups).merge(limits)
    formats = {**groups, "read": ".0%", "bound": ".2f", "mean": ".2f", "worst": ".2f", "best": ".2f", "losses": "d"}
    note = (
        "Speed-up over dense cuBLAS. Each token has its zeros at places of its own, so a batch of N reads "
        f"1 - sparsity^N of the weights; the bound is the inverse of that. {SUMMARY_NOTE}"
    )
    cells = formatted(lines.assign(bound=1 / lines["read"]), formats)
    return Table("activations_fade", "How the gain fades as the batch grows", note, cells, headline=True)
