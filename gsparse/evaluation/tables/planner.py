"""The tables that judge the planner and the design space: accuracy, the ablation, and which plans win."""

import json
from collections.abc import Iterator

import pandas as pd

from gsparse.evaluation.store.records import FULL, TUNED, UNTIMED
from gsparse.evaluation.tables.comparison import by_width, geometric_mean, nearest, time_of
from gsparse.evaluation.tables.table import Table, formatted
from gsparse.ops.spmm import plan_from_data
from gsparse.ops.spmm.boxes.plan import STAGES, BoxesPlan
from gsparse.ops.spmm.family import Plan

STEPS = ("a block per row", "best of the seven", "free partitions", "several levels", "layout", "everything")
SEARCHES = {"precision": "", "contender": ""}


def accuracy_tables(rows: pd.DataFrame, folder_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """Only for the precisions in which the folder holds full searches."""
    default = rows[rows["contender"] == TUNED]
    full = nearest(FULL, default, folder_rows)
    drift = drift_of(default, full["id"], candidates)
    usual = drift.groupby([default["precision"], default["columns"]]).transform("median")
    scale = drift.fillna(usual).fillna(1)
    full_us = full["time_us"] * scale
    shares = default.assign(
        none=full_us / time_of(UNTIMED, rows)[default.index],
        default=full_us / default["time_us"].where(default["verified"]),
        columns=default["columns"].map("{:.0f}".format).astype(str),
    )
    shares = shares[shares["precision"].isin(shares["precision"][full_us.notna()])]
    note = (
        "The speed of effort=none and of the default, as a share of that of the winner of effort=full: geometric "
        f"means and worst cases. {shares['held_out'].sum()} of these {len(shares)} cases were planned by a cost model "
        "trained without their group. The searches may come from different runs, so the full one's time is scaled by "
        "the median ratio between the times of the plans that it shares with the default one. That is known in "
        f"{drift.count()} cases; the others take their width's median, or 1. The scale's geometric mean is "
        f"{geometric_mean(scale[full_us.notna()]):.3f}. A share can pass 100%. A case is lacking if one of its "
        "three times is."
    )
    widths = pd.concat([shares.sort_values("columns", key=pd.to_numeric), shares.assign(columns="all")])
    groups = shares[shares["group"] != ""].sort_values("group")
    return [
        Table("accuracy", "The planner's accuracy", note, accuracy_by("columns", widths), headline=True),
        Table("accuracy_groups", "The planner's accuracy in each group", "As above.", accuracy_by("group", groups)),
    ]


def drift_of(searches: pd.DataFrame, references: pd.Series, candidates: pd.DataFrame) -> pd.Series:
    """For each search, the median ratio of its times to its reference's, over the plans that both timed in full."""
    timed = candidates[~candidates["brief"] & (candidates["data"] != "")].dropna(subset="time_us")
    own = searches[["id"]].assign(reference=references).dropna().astype(str).merge(timed)
    both = own.merge(timed.rename(columns={"id": "reference", "time_us": "reference_us"}), on=["reference", "data"])
    return searches["id"].map((both["time_us"] / both["reference_us"]).groupby(both["id"]).median()).astype(float)


def accuracy_by(name: str, shares: pd.DataFrame) -> pd.DataFrame:
    flagged = shares.assign(lacking=shares["none"].isna() | shares["default"].isna())
    lines = flagged.groupby(["precision", name], as_index=False, sort=False).agg(
        cases=("lacking", "size"),
        lacking=("lacking", "sum"),
        none_mean=("none", geometric_mean),
        none_worst=("none", "min"),
        default_mean=("default", geometric_mean),
        default_worst=("default", "min"),
    )
    counts = {"precision": "", name: "", "cases": "d", "lacking": "d"}
    return formatted(lines, counts | dict.fromkeys(lines.columns[len(counts) :], ".1%"))


def ablation_tables(rows: pd.DataFrame, folder_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    searches = rows[rows["contender"] == FULL]
    searches = searches.assign(baseline_us=nearest("cusparse", searches, folder_rows)["time_us"])
    timed = candidates[candidates["id"].isin(searches["id"])].dropna(subset="time_us")
    steps = timed["data"].map(step_of).astype(int)
    best = [timed[steps <= step].groupby("id")["time_us"].min() for step in range(len(STEPS))]
    whole = searches[searches["id"].isin(best[0].index)]
    times = [each.reindex(whole["id"]).to_numpy() for each in best]
    ladder = pd.concat(
        whole.assign(order=step, plans=name, first_us=times[0], time_us=times[step]) for step, name in enumerate(STEPS)
    )
    method = (
        "Geometric means of the fastest plan that effort=full timed within each step and those above it, "
        "over {} of the {} full searches. The seven are the named strategies. Then come any partition with one level "
        "of reduction; several levels and parts; sorting, padding and other choices of layout; and all other plans."
    )

    def table(name: str, title: str, reference: str) -> Table:
        compared = ladder.assign(speedup=ladder[reference] / ladder["time_us"]).dropna(subset="speedup")
        cells = by_width(compared, {"precision": "", "order": "d", "plans": ""}).drop(columns="order")
        note = method.format(compared["id"].nunique(), len(searches))
        return Table(name, title, note, cells, headline=True)

    return [
        table("ablation", "Ablation: speed-up over a block per row", "first_us"),
        table("ablation_cusparse", "Ablation: speed-up over cuSPARSE at its best", "baseline_us"),
    ]


def step_of(data: str) -> int:
    plan = plan_of(data)
    return STAGES.index(plan.stage) if isinstance(plan, BoxesPlan) else len(STAGES) - 1


def plan_of(data: str) -> Plan | None:
    return plan_from_data(json.loads(data)) if data else None


def winner_tables(rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    winners = rows[rows["contender"].isin([TUNED, FULL]) & rows["verified"]]
    winners = winners.merge(candidates[["id", "plan", "data"]].drop_duplicates(["id", "plan"]))
    pieces = winners.assign(piece=[sorted(set(pieces_of(plan_of(data)))) for data in winners["data"]]).explode("piece")
    note = "How many winners have each piece, in any of their parts."
    return [
        Table("wins", "Which strategies win", "The matrices that each won.", counted(winners, "strategy")),
        Table("wins_pieces", "What the winners are made of", note, counted(pieces, "piece")),
    ]


def pieces_of(plan: object) -> Iterator[str]:
    """A plan that splits A between tensor cores and CUDA cores has those of its plan for the latter too."""
    if not isinstance(plan, BoxesPlan):
        if plan is not None:
            yield "reuse: tensor cores"
            yield from pieces_of(getattr(plan, "rest", None))
        return
    for part in plan.parts:
        yield from (f"partition: {cut.partition.replace('_', ' ')}" for cut in part.cuts)
        yield from (f"reduction: {level} {name}" for level, name in part.reductions(plan.geometry).items())
    options = {
        "partition: several parts": len(plan.parts) > 1,
        "reduction: atomic": plan.atomic,
        "layout: sorted by length": any(part.sort for part in plan.parts),
        "layout: sorted by shared columns": plan.similar,
        "layout: interleaved": plan.interleave,
        "layout: relative columns": plan.relative,
        "layout: offset arithmetic": plan.arithmetic,
        "layout: streamed": plan.stream_a or plan.stream_c,
        "reuse: bundles of rows": plan.bundle > 1,
    }
    yield from (name for name, applies in options.items() if applies)


def counted(winners: pd.DataFrame, name: str) -> pd.DataFrame:
    """A line for each value of `name`, and a column for each width. A width that was not measured stays empty."""
    counts = winners.groupby([*SEARCHES, name, "columns"]).size().unstack("columns")
    measured = counts.groupby(list(SEARCHES)).transform("count") > 0
    grid = counts.fillna(0).where(measured).rename(columns="N={:.0f}".format)
    return formatted(grid.reset_index(), {**SEARCHES, name: "", **dict.fromkeys(grid.columns, ".0f")})


def search_table(rows: pd.DataFrame, candidates: pd.DataFrame) -> Table:
    plans = candidates.assign(failed=candidates["time_us"].isna()).groupby("id")
    searches = rows.join(plans.agg(timed=("time_us", "count"), failed=("failed", "sum")), on="id", how="inner")
    lines = searches.groupby(list(SEARCHES), as_index=False).agg(
        matrices=("matrix", "nunique"),
        searches=("timed", "size"),
        plans_timed=("timed", "sum"),
        fewest=("timed", "min"),
        most=("timed", "max"),
        plans_failed=("failed", "sum"),
    )
    cells = formatted(lines, SEARCHES | dict.fromkeys(lines.columns[len(SEARCHES) :], "d"))
    return Table("searches", "Searches", "The fewest and most plans are those of one search.", cells)
