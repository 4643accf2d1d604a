"""The tables for pruned weights, whose baseline is dense cuBLAS."""

import pandas as pd

from gsparse.core.precision import precision_named
from gsparse.evaluation.store.records import SERIAL
from gsparse.evaluation.tables.comparison import (
    SUMMARY,
    SUMMARY_NOTE,
    by_width,
    compared_with,
    dense_precision,
    launch_mode,
    ours,
    preparation_table,
    summarised,
)
from gsparse.evaluation.tables.fewer_bytes import fade_table, quantised_tables, share_read
from gsparse.evaluation.tables.table import Table, formatted
from gsparse.ops.spmm.baselines import BASELINES, QUANTISED_BASELINES

LINES = {"precision": "", "pattern": "", "sparsity": ".0%", "contender": ""}
GROUPS = {**LINES, "columns": ".0f"}
LAUNCH_US = 1.0  # what an empty kernel takes in a graph


def weight_tables(rows: pd.DataFrame) -> list[Table]:
    compared = compared_with("cublas", rows)
    serial = compared[compared["contender"] == SERIAL]
    others = compared[compared["contender"].isin(set(BASELINES) - {"cublas", *QUANTISED_BASELINES})]
    own = ours(compared.drop(serial.index))
    means = "Geometric means over the shapes on which both sides verified."
    launch = f"Dependent launch: {launch_mode(own['dependent_launch'][own['verified']])}."
    quantised = compared[compared["contender"].isin(QUANTISED_BASELINES)]
    spread = formatted(summarised(own, GROUPS), {**GROUPS, **SUMMARY})
    speedups = by_width(pd.concat([own, quantised]), LINES)
    return [
        Table("weights_speedup", "Speed-up over dense cuBLAS", f"{means} {launch}", speedups, headline=True),
        *quantised_tables(own, quantised, LINES),
        fade_table(own),
        Table(
            "weights_serial", "The same plans without dependent launch", means, by_width(serial, LINES), headline=True
        ),
        memory_limit_table(own, launch),
        size_table(own),
        Table("weights_baselines", "Other libraries' speed-up over dense cuBLAS", means, by_width(others, LINES)),
        Table("weights_spread", "Worst cases, losses and failures", SUMMARY_NOTE, spread),
        preparation_table(own, GROUPS, "cuBLAS"),
        Table("weights_shapes", "Each shape's speed-up", launch, by_width(own, {**LINES, "matrix": ""})),
    ]


def memory_limit_us(rows: pd.DataFrame) -> pd.Series:
    itemsize = dense_precision(rows).map(lambda name: precision_named(name).itemsize).astype(float)
    moved = rows["bytes"] * share_read(rows) + (rows["rows"] + rows["cols"]) * rows["columns"] * itemsize
    return LAUNCH_US + moved / (rows["bandwidth_tb_s"] * 1e6)


def memory_limit_table(rows: pd.DataFrame, launch: str) -> Table:
    """Empty for a GPU whose read bandwidth is not known."""
    shares = rows.assign(share=memory_limit_us(rows) / rows["time_us"].where(rows["verified"]))
    note = (
        f"The limit is {LAUNCH_US:g} us plus the time to read the stored bytes, B and C once "
        f"at {rows['bandwidth_tb_s'].max():g} TB/s. {launch} "
        "Calls that overlap hide part of their launch, so a share can pass 100%."
    )
    cells = by_width(shares, LINES, value="share", spec=".0%")
    return Table("weights_memory_limit", "Share of the memory limit reached", note, cells)


def size_table(rows: pd.DataFrame) -> Table:
    sized = rows.assign(size=rows["bytes"] / (rows["rows"] * rows["cols"])).dropna(subset="size")
    lines = sized.groupby(list(LINES), as_index=False).agg(
        mean=("size", "mean"), most=("size", "max"), strategies=("strategy", lambda names: ", ".join(sorted({*names})))
    )
    cells = formatted(lines, {**LINES, "mean": ".3f", "most": ".3f", "strategies": ""})
    return Table("weights_bytes", "Device bytes per weight", "All metadata included; pruned weights count too.", cells)
