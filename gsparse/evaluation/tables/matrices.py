"""The tables for sparse matrices times a dense B: the speed-ups over cuSPARSE, and how well the search does."""

import json
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from gsparse.evaluation.experiments.config import load_suite
from gsparse.evaluation.store.records import COLD_COMPILE, FIRST_COMPILE, FULL, SAMPLED, TUNED, UNTIMED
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
    keep_in_order,
    summarise,
    summarise_by_width,
    tabulate_preparation,
)
from gsparse.evaluation.tables.table import Exhibit, Placeholder, Table, format_cells
from gsparse.ops.spmm.boxes.plan import STAGES, BoxesPlan
from gsparse.ops.spmm.operation import Spmm

GROUPS = ("precision", "columns", "contender")
SIXTEEN_BITS = ("fp16", "bf16")
HISTOGRAM_BINS = {"below 1": 0, "1 to 1.5": 1, "1.5 to 2": 1.5, "2 to 3": 2, "3 to 5": 3, "5 or more": 5}
ABLATION_STEPS = ("a block per row", "best of the seven", "free partitions", "several levels", "layout", "everything")
LINES = ["precision", "contender"]  # A table that has a column for each width groups its lines by these.


def tabulate_matrices(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    """Return an experiment's tables. Full searches and baselines may come from any experiment in `all_rows`."""
    ours = compare(rows, "cusparse").assign(default_us=find_times("cusparse_default", rows))[is_ours(rows)]
    vendor = rows[rows["contender"] == "cusparse"]
    return [
        *([_tabulate_speedup(ours, _tried_csr_only(vendor, candidates))] if len(vendor) else []),
        _tabulate_sixteen_bits(ours, rows),
        *_tabulate_accuracy(rows, all_rows, candidates),
        *_tabulate_ablation(rows, all_rows, candidates),
        *_tabulate_winners(rows, candidates),
        _tabulate_searches(ours, candidates),
        tabulate_preparation(ours, GROUPS, "cuSPARSE"),
        _tabulate_each_matrix(ours[ours["contender"] != SAMPLED]),
    ]


def _tried_csr_only(vendor: pd.DataFrame, candidates: pd.DataFrame) -> bool:
    """Return whether any of cuSPARSE's times lacks the other formats and the fp32 output. COO suits any nonzeros."""
    tried_coo = candidates["id"][candidates["plan"].str.startswith("COO")]
    return not vendor["id"][vendor["verified"] & (vendor["nnz"] != 0)].isin(tried_coo).all()


def _tabulate_speedup(rows: pd.DataFrame, csr_only: bool) -> Table:
    cells = summarise(
        rows.assign(over_default=compute_speedups(rows, rows["default_us"])),
        GROUPS,
        *STATISTICS,
        mean_over_default=Statistic("over_default", geometric_mean),
        lacking_there=Statistic("over_default", count_missing, ".0f"),
    )
    note = f"{MEAN_NOTE} {LACKING_NOTE} The last two columns compare with cuSPARSE's default algorithm."
    if csr_only and rows["precision"].isin(SIXTEEN_BITS).any():
        note += " In 16 bits, often only cuSPARSE's slow algorithms meet the error bound, which inflates the mean."
    title = "Speed-up over cuSPARSE " + ("on CSR only" if csr_only else "at its best")
    return Table("speedup", title, note, cells, headline=True)


def _tabulate_sixteen_bits(ours: pd.DataFrame, rows: pd.DataFrame) -> Table:
    """Compare with cuSPARSE in fp32 too, which is often faster than its 16-bit algorithms that meet the error bound."""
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
        "collection: SuiteSparse or generated": collection[is_public],
        "SuiteSparse sample": ours[ours["experiment"] == "suitesparse"],
    }
    return pd.concat([members.assign(set=name) for name, members in sets.items()], ignore_index=True)


def tabulate_matrix_sets(sets: pd.DataFrame) -> Exhibit:
    title = "Speed-up over cuSPARSE's fastest timed algorithm"
    if sets.empty:
        return Placeholder(title, "collection")
    note = (
        f"All products are in fp32, with warm caches. {MEAN_NOTE} The matrices that are from SuiteSparse or generated "
        "also have a mean of their own, since they depend on one site only."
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


def _tabulate_accuracy(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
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


def _tabulate_ablation(rows: pd.DataFrame, all_rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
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
        tabulate("ablation_cusparse", "cuSPARSE's fastest timed algorithm", "cusparse_us"),
    ]


def _parse_plan(data: str) -> object:
    return Spmm.plan_from_data(json.loads(data)) if data else None


def _find_ablation_step(data: str) -> int:
    plan = _parse_plan(data)
    return STAGES.index(plan.stage) if isinstance(plan, BoxesPlan) else len(STAGES) - 1


def _tabulate_winners(rows: pd.DataFrame, candidates: pd.DataFrame) -> list[Table]:
    winners = rows[rows["contender"].isin([TUNED, FULL]) & rows["verified"]]
    winners = winners.merge(candidates[["id", "plan", "data"]].drop_duplicates(["id", "plan"]))
    techniques = [sorted(set(_list_techniques(_parse_plan(data)))) for data in winners["data"]]
    pieces = winners.assign(piece=techniques).explode("piece")
    wins_note = "Each cell counts the matrices on which that strategy won."
    pieces_note = "Each cell counts the winning plans that use that technique in any of their parts."
    return [
        Table("wins", "Which strategies win", wins_note, _count_by_width(winners, "strategy")),
        Table("wins_pieces", "What the winners are made of", pieces_note, _count_by_width(pieces, "piece")),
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
    counts = winners.groupby([*LINES, column, "columns"]).size().unstack("columns")
    measured = counts.groupby(LINES).transform("count") > 0
    grid = counts.fillna(0).where(measured).rename(columns="N={:.0f}".format)
    return format_cells(grid.reset_index(), *LINES, column, **dict.fromkeys(grid.columns, ".0f"))


def _tabulate_searches(rows: pd.DataFrame, candidates: pd.DataFrame) -> Table:
    plans = candidates.assign(failed=candidates["time_us"].isna()).groupby("id")
    cells = summarise(
        rows.join(plans.agg(timed=("time_us", "count"), failed=("failed", "sum")), on="id", how="inner"),
        LINES,
        matrices=Statistic("matrix", "nunique", "d"),
        searches=Statistic("timed", "size", "d"),
        plans_timed=Statistic("timed", "sum", "d"),
        fewest=Statistic("timed", "min", "d"),
        most=Statistic("timed", "max", "d"),
        plans_failed=Statistic("failed", "sum", "d"),
    )
    return Table("searches", "Searches", '"Fewest" and "most" count the plans that a single search timed.', cells)
