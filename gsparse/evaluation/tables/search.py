"""The tables that judge SpMM's search: the cost model's accuracy, the ablation, and which plans win."""

import json
from collections.abc import Iterator

import pandas as pd

from gsparse.evaluation.store.records import FULL, TUNED, UNTIMED
from gsparse.evaluation.tables.speedups import (
    Statistic,
    compute_speedups,
    find_in_any_experiment,
    find_times,
    geometric_mean,
    keep_in_order,
    summarise,
    summarise_by_width,
)
from gsparse.evaluation.tables.table import Table, format_cells
from gsparse.ops.spmm.boxes.plan import STAGES, BoxesPlan
from gsparse.ops.spmm.operation import Spmm

ABLATION_STEPS = ("a block per row", "best of the seven", "free partitions", "several levels", "layout", "everything")
GROUPS = ["precision", "contender"]


def tabulate_accuracy(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """Compare the cheaper efforts with a full search, in the precisions for which `all_rows` hold one."""
    default = rows[rows["contender"] == TUNED]
    full = find_in_any_experiment(FULL, default, all_rows)
    drift = _measure_drift(default, full["id"], candidates)
    scale = drift.fillna(drift.groupby([default["precision"], default["columns"]]).transform("median")).fillna(1)
    full_us = full["time_us"] * scale
    shares = default.assign(
        none=full_us / find_times(UNTIMED, rows)[default.index], default=compute_speedups(default, full_us)
    )
    shares = shares[shares["precision"].isin(shares["precision"][full_us.notna()])]
    note = (
        "Each share is the speed of effort=none, or of the default effort, divided by the speed of the plan that "
        f"effort=full found. Means are geometric. In {shares['held_out'].sum()} of these {len(shares)} cases, the cost "
        "model was trained without the matrix's group. The searches may come from different runs, so the full search's "
        "time is scaled by the median ratio between the two runs' times for the plans that both timed. That ratio is "
        f"known in {drift.count()} cases; the others use the median for their width, or 1. The geometric mean of the "
        f'scale is {geometric_mean(scale[full_us.notna()]):.3f}. A share can exceed 100%. "Lacking" counts the cases '
        "in which one of the three times is missing."
    )
    widths = shares.sort_values("columns")
    widths = pd.concat([widths.assign(width=widths["columns"].map("{:.0f}".format)), shares.assign(width="all")])
    by_width = _summarise_shares(widths.assign(width=keep_in_order(widths["width"])), "width")
    by_group = _summarise_shares(shares[shares["group"] != ""], "group")
    group_note = "These are the shares of the previous table, for each group of matrices."
    return [
        Table("accuracy", "The planner's accuracy", note, by_width.rename(columns={"width": "columns"}), headline=True),
        Table("accuracy_groups", "The planner's accuracy in each group", group_note, by_group),
    ]


def _measure_drift(searches: pd.DataFrame, reference_ids: pd.Series, candidates: pd.DataFrame) -> pd.Series:
    """Return, for each search, the median ratio of its times to its reference's, over the plans that both timed."""
    timed = candidates[~candidates["brief"] & (candidates["data"] != "")].dropna(subset="time_us")
    own = searches[["id"]].assign(reference=reference_ids).dropna().astype(str).merge(timed)
    both = own.merge(timed.rename(columns={"id": "reference", "time_us": "reference_us"}), on=["reference", "data"])
    return searches["id"].map((both["time_us"] / both["reference_us"]).groupby(both["id"]).median()).astype(float)


def _summarise_shares(shares: pd.DataFrame, column: str) -> pd.DataFrame:
    return summarise(
        shares.assign(lacking=shares["none"].isna() | shares["default"].isna()),
        ["precision", column],
        cases=Statistic("lacking", "size", "d"),
        lacking=Statistic("lacking", "sum", "d"),
        none_mean=Statistic("none", geometric_mean, ".1%"),
        none_worst=Statistic("none", "min", ".1%"),
        default_mean=Statistic("default", geometric_mean, ".1%"),
        default_worst=Statistic("default", "min", ".1%"),
    )


def tabulate_ablation(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """Show how the fastest plan of a full search improves as the design space grows."""
    searches = rows[rows["contender"] == FULL]
    searches = searches.assign(cusparse_us=find_in_any_experiment("cusparse", searches, all_rows)["time_us"])
    timed = candidates[candidates["id"].isin(searches["id"])].dropna(subset="time_us")
    steps = timed["data"].map(_find_ablation_step).astype(int)
    fastest = [timed[steps <= step].groupby("id")["time_us"].min() for step in range(len(ABLATION_STEPS))]
    complete = searches[searches["id"].isin(fastest[0].index)]
    times = [each.reindex(complete["id"]).to_numpy() for each in fastest]
    by_step = pd.concat(
        complete.assign(step=step, plans=name, first_us=times[0], time_us=times[step])
        for step, name in enumerate(ABLATION_STEPS)
    )

    def tabulate(name: str, baseline: str, column: str) -> Table:
        compared = by_step.assign(speedup=by_step[column] / by_step["time_us"]).dropna(subset="speedup")
        note = (
            "Each line adds plans to those of the lines above it, and takes the fastest one that effort=full timed. "
            f"Means are geometric, and cover {compared['id'].nunique()} of the {len(searches)} full searches. The "
            "second line adds the seven named strategies. The next lines add any partition with one level of "
            "reduction; several levels and parts; sorting, padding and other choices of layout; and all other plans."
        )
        cells = summarise_by_width(compared, ["precision", "step", "plans"]).drop(columns="step")
        return Table(name, f"Ablation: speed-up over {baseline}", note, cells, headline=True)

    return [
        tabulate("ablation", "a block per row", "first_us"),
        tabulate("ablation_cusparse", "cuSPARSE at its best", "cusparse_us"),
    ]


def _parse_plan(data: str) -> object:
    return Spmm.plan_from_data(json.loads(data)) if data else None


def _find_ablation_step(data: str) -> int:
    plan = _parse_plan(data)
    return STAGES.index(plan.stage) if isinstance(plan, BoxesPlan) else len(STAGES) - 1


def tabulate_winners(rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    winners = rows[rows["contender"].isin([TUNED, FULL]) & rows["verified"]]
    winners = winners.merge(candidates[["id", "plan", "data"]].drop_duplicates(["id", "plan"]))
    techniques = [sorted(set(_list_techniques(_parse_plan(data)))) for data in winners["data"]]
    pieces = winners.assign(piece=techniques).explode("piece")
    wins_note = "Each cell counts the matrices on which that strategy won."
    pieces_note = "Each cell counts the winning plans that use that technique in any of their parts."
    return [
        Table("wins", "Which strategies win", wins_note, _count_by_width(winners, "strategy")),
        Table(
            "wins_pieces",
            "What the winners are made of",
            pieces_note,
            _count_by_width(pieces.explode("piece"), "piece"),
        ),
    ]


def _list_techniques(plan: object) -> Iterator[str]:
    """Yield the techniques that a plan uses. A split plan also uses those of its part on CUDA cores."""
    if not isinstance(plan, BoxesPlan):
        if plan is not None:
            yield "reuse: tensor cores"
            yield from _list_techniques(getattr(plan, "rest", None))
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


def _count_by_width(winners: pd.DataFrame, column: str) -> pd.DataFrame:
    """Count the winners with each value of `column` at each width. A width that was not measured stays empty."""
    counts = winners.groupby([*GROUPS, column, "columns"]).size().unstack("columns")
    measured = counts.groupby(GROUPS).transform("count") > 0
    grid = counts.fillna(0).where(measured).rename(columns="N={:.0f}".format)
    return format_cells(grid.reset_index(), *GROUPS, column, **dict.fromkeys(grid.columns, ".0f"))


def tabulate_searches(rows: pd.DataFrame, candidates: pd.DataFrame) -> Table:
    plans = candidates.assign(failed=candidates["time_us"].isna()).groupby("id")
    cells = summarise(
        rows.join(plans.agg(timed=("time_us", "count"), failed=("failed", "sum")), on="id", how="inner"),
        GROUPS,
        matrices=Statistic("matrix", "nunique", "d"),
        searches=Statistic("timed", "size", "d"),
        plans_timed=Statistic("timed", "sum", "d"),
        fewest=Statistic("timed", "min", "d"),
        most=Statistic("timed", "max", "d"),
        plans_failed=Statistic("failed", "sum", "d"),
    )
    return Table("searches", "Searches", '"Fewest" and "most" count the plans that a single search timed.', cells)
