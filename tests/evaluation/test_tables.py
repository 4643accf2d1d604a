from dataclasses import replace

import pytest

from gsparse.evaluation.stages.measuring import encode_plan
from gsparse.evaluation.store.records import Candidate
from gsparse.evaluation.tables.experiments import write_tables
from gsparse.ops.spmm.boxes.parts import Cut, Part
from gsparse.ops.spmm.boxes.plan import NAMED, BoxesPlan
from gsparse.ops.spmm.operation import Spmm


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_the_summary_counts_losses_and_failures_and_averages_geometrically(tabulated, outcome):
    tables = tabulated(
        [
            outcome("won", time_us=1.0, prepare_s=0.7),
            outcome("lost", time_us=16.0, prepare_s=0.1),
            outcome("wrong", time_us=0.1, verified=False, failure="the error is 9 times its bound"),
            *(outcome(name, "cusparse", 8.0) for name in ("won", "lost", "wrong")),
            *(outcome(name, "cusparse_default", 12.0) for name in ("won", "lost", "wrong")),
        ]
    )
    (line,) = tables["speedup"]
    expected = {"matrices": "2", "mean": "2.00", "worst": "0.50", "best": "8.00", "losses": "1", "failures": "1"}
    assert line.items() >= (expected | {"mean over default": "3.00", "dependent launch": "off"}).items()
    assert tables["preparation"][0].items() >= {"median calls to repay": "100000", "never repaid": "1"}.items()
    assert [row["matrix"] for row in tables["failures"]] == ["wrong"]


def test_a_mean_says_how_many_ratios_a_failed_baseline_costs_it(tabulated, outcome):
    wrong = {"time_us": None, "verified": False, "failure": "the error is 9 times its bound"}
    rows = [*map(outcome, "abc"), outcome("a", "cusparse", 2.0), outcome("b", "cusparse", 8.0)]
    rows += [outcome("c", "cusparse", **wrong), outcome("a", "cusparse_default", 3.0)]
    (line,) = tabulated(rows)["speedup"]
    assert line.items() >= {"matrices": "2", "lacking": "1", "mean": "4.00", "lacking there": "2"}.items()


def test_any_operation_is_compared_with_each_of_its_baselines(tabulated, outcome):
    times = {"a": (1.0, 2.0, 3.0), "b": (2.0, 16.0, None)}
    rows = [
        outcome(name, contender, time_us, operator="unregistered", verified=time_us is not None)
        for name, each in times.items()
        for contender, time_us in zip(("gsparse", "vendor", "other"), each, strict=True)
    ]
    rows.append(outcome("a", "forced", 4.0, operator="unregistered", strategy="forced"))
    tables = tabulated(rows)
    assert [[line[name] for name in ("baseline", "contender", "mean", "lacking")] for line in tables["speedup"]] == [
        ["other", "forced", "0.75", "0"],
        ["other", "gsparse", "3.00", "1"],
        ["vendor", "forced", "0.50", "0"],
        ["vendor", "gsparse", "4.00", "0"],
    ]
    assert (len(tables["matrices"]), len(tables["failures"])) == (6, 1)


def test_a_16_bit_product_also_meets_cusparse_in_fp32(tabulated, outcome):
    rows = []
    for name, (narrow_us, wide_us) in {"a": (2.0, 4.0), "b": (1000.0, 8.0), "c": (6.0, 4.0)}.items():
        rows += [outcome(name, precision="fp16"), outcome(name, "cusparse", narrow_us, precision="fp16")]
        rows += [outcome(name, "cusparse", wide_us)]
    (line,) = tabulated(rows)["either_precision"]
    assert line.items() >= {"mean": "4.00", "worst": "2.00", "best": "8.00", "median in 16 bits": "6.00"}.items()


@pytest.mark.parametrize(("tried", "title"), [("CSR_ALG2", "on CSR only"), ("COO_ALG4", "at its best")])
def test_times_of_cusparse_that_lack_its_other_formats_are_labelled(tried, title, outcome, tabulated, tmp_path):
    vendor = [outcome("a", "cusparse", 4.0, precision=precision) for precision in ("fp16", "fp32")]
    vendor = [replace(each, candidates=[Candidate(tried, 4.0, "", False, "")]) for each in vendor]
    tables = tabulated([outcome("a", precision="fp16"), *vendor])
    assert [line["mean"] for line in tables["speedup"]] == ["4.00"]
    assert any(f"Speed-up over cuSPARSE {title}" in page.read_text() for page in tmp_path.rglob("*.md"))


def test_accuracy_is_a_share_of_the_full_search_of_any_experiment(tabulated, outcome):
    times = {"a": (8.0, 2.5, 2.0), "b": (1.0, 1.25, 1.0), "c": (1.0, 1.0, None)}
    rows = []
    for name, (none, default, full) in times.items():
        rows += [outcome(name, "gsparse_none", none, group=name), outcome(name, "gsparse", default, group=name)]
        rows += [outcome(name, "gsparse_full", full, experiment="survey")] * bool(full)
    tables = tabulated([*rows, outcome("a", precision="fp16")])
    expected = {"cases": "3", "lacking": "1", "none mean": "50.0%", "none worst": "25.0%", "default mean": "80.0%"}
    assert [line["columns"] for line in tables["accuracy"]] == ["8", "all"]
    assert all(line.items() >= expected.items() for line in tables["accuracy"])
    assert [line["none mean"] for line in tables["accuracy_groups"]] == ["25.0%", "100.0%", ""]


def test_accuracy_takes_no_credit_for_a_faster_run(tabulated, outcome):
    def search(matrix, contender, times, **fields):
        plans = {BoxesPlan("banded", (NAMED["warp_total"],), 2, 4, block_size=size): us for size, us in times.items()}
        tried = [Candidate(str(plan), us, brief=us > 50, data=encode_plan(Spmm, plan)) for plan, us in plans.items()]
        return outcome(matrix, contender, min(times.values()), tried, group=matrix, **fields)

    earlier = {32: 4.0, 64: 8.0, 128: 10.0, 256: 99.0}
    rows = [search(name, "gsparse_full", earlier, experiment="survey") for name in "ab"]
    rows += [search("a", "gsparse", {64: 4.0, 128: 5.0, 256: 9.9}), search("b", "gsparse", {512: 2.5})]
    assert [line["default mean"] for line in tabulated(rows)["accuracy_groups"]] == ["50.0%", "80.0%"]
    assert tabulated([search("a", "gsparse_full", {64: 4.0})])["accuracy_groups"][0]["default mean"] == "100.0%"


def test_each_step_of_the_ablation_keeps_the_best_plan_so_far(tabulated, outcome):
    free = BoxesPlan("banded", (Part((Cut("warp", "rows", 2),)),), 2, 4)
    plans = {
        replace(free, name="block_total", parts=(NAMED["block_total"],)): 16.0,
        replace(free, name="warp_total", parts=(NAMED["warp_total"],)): 8.0,
        free: 10.0,
        replace(free, parts=(Part((Cut("thread", "runs", 8),), "warp"),)): 4.0,
        replace(free, relative=True): None,
        (winner := replace(free, bundle=4)): 2.0,
    }
    tried = [Candidate(str(plan), time_us, data=encode_plan(Spmm, plan)) for plan, time_us in plans.items()]
    search = outcome("a", "gsparse_full", 2.1, tried, plan=str(winner), strategy="banded")
    tables = tabulated([search, outcome("a", "cusparse", 4.0, experiment="other")])
    assert [float(line["N=8"]) for line in tables["ablation"]] == [1, 2, 2, 4, 4, 8]
    assert [float(line["N=8"]) for line in tables["ablation_cusparse"]] == [0.25, 0.5, 0.5, 1, 1, 2]
    assert [(line["strategy"], line["N=8"]) for line in tables["wins"]] == [("banded", "1")]
    pieces = {line["piece"] for line in tables["wins_pieces"]}
    assert pieces == {"partition: rows", "reduction: warp TOTAL", "layout: interleaved", "reuse: bundles of rows"}
    assert tables["searches"][0].items() >= {"plans timed": "5", "plans failed": "1"}.items()


def test_gpu_models_never_share_a_mean(tabulated, outcome):
    times = {"GPU A": 2.0, "GPU B": 8.0}
    rows = [row for gpu, us in times.items() for row in (outcome(gpu=gpu), outcome("a", "cusparse", us, gpu=gpu))]
    means = {line["setting"].split(",")[0]: float(line["mean"]) for line in tabulated(rows)["speedup"]}
    assert means == times


@pytest.mark.parametrize("bandwidth", [2.0, None])
def test_weights_are_compared_with_cublas_and_with_the_memory_limit(tabulated, outcome, bandwidth):
    weights = {"pattern": "2:4", "sparsity": 0.5, "precision": "fp16", "rows": 2000, "cols": 2000, "columns": 250}
    weights["bandwidth_tb_s"] = bandwidth
    tables = tabulated(
        [
            outcome("w", "gsparse", 5.0, bytes=4_000_000, dependent_launch=True, **weights),
            outcome("w", "gsparse_serial", 8.0, **weights),
            outcome("w", "cusparselt", 20.0, **weights),
            outcome("w", "cublas", 10.0, **weights),
        ]
    )
    speedups = [tables[f"weights_{name}"][0]["N=250"] for name in ("speedup", "serial", "baselines")]
    assert speedups == ["2.00", "1.25", "0.50"]
    assert tables["weights_bytes"][0]["most"] == "1.000"
    # 4 MB of weights and 2 MB of X and Y take 3 us at 2 TB/s, after 1 us for the launch.
    assert [line["N=250"] for line in tables.get("weights_memory_limit", [])] == (["80%"] if bandwidth else [])


@pytest.mark.parametrize("kind", [{}, {"pattern": "random", "sparsity": 0.7}])
@pytest.mark.parametrize("contender", ["gsparse", "cublas", "cusparse"])
def test_a_lone_failure_is_reported_until_it_is_mended(tabulated, outcome, kind, contender):
    failed = outcome("a", contender, None, verified=False, failure="hung", **kind)
    assert tabulated([failed])["failures"][0]["failure"] == "hung"
    assert "failures" not in tabulated([outcome("a", contender, **kind)])


def test_emulated_rows_get_no_speedup(tmp_path, tabulated, outcome):
    assert set(tabulated([outcome(time_us=None, gpu="emulator")])) == {"verification"}
    assert "Nothing was timed" in (tmp_path / "test.md").read_text()


def test_a_name_stays_text_in_every_form(tmp_path, tabulated, outcome):
    tables = tabulated([outcome(r"[x]_$a|b<i>\input&"), outcome("=1+1")])
    assert r"| \[x\]\_\$a\|b\<i\>\\input\& " in (tmp_path / "test.md").read_text()
    latex = (tmp_path / "test.tex").read_text()
    assert r"{[}x]\_\$a\textbar{}b\ensuremath{<}i\ensuremath{>}\textbackslash{}input\& " in latex
    assert r"\toprule" in latex
    assert tables["matrices"][0]["matrix"] == "'=1+1"


def test_tables_follow_from_the_measurements_alone(tmp_path, tabulated, outcome):
    tabulated([outcome(time_us=1 / 3, prepare_s=0.2), outcome("a", "cusparse", 2 / 3)])
    written = contents(tmp_path)
    for path in written:
        if path.name not in ("measurements.csv", "candidates.csv.gz"):
            (tmp_path / path).unlink()
    write_tables(tmp_path)
    assert contents(tmp_path) == written


WEIGHTS = {"rows": 64, "cols": 64, "pattern": "2:4", "sparsity": 0.5, "precision": "fp16", "cold": True}


def test_fp8_takes_the_mode_in_which_gsparse_is_faster_and_that_modes_own_baselines(tabulated, outcome):
    times = {
        ("a", "fp8"): (2.0, 4.0, 4.0),
        ("a", "fp8-dynamic"): (3.0, 9.0, 1.0),  # The speed-up is greater here, but gsparse is slower.
        ("b", "fp8"): (2.0, 2.0, 1.0),
        ("b", "fp8-dynamic"): (1.0, 8.0, 2.0),
    }
    rows = [
        outcome(matrix, contender, time_us, **WEIGHTS | {"precision": mode, "b_precision": "fp16"})
        for (matrix, mode), each in times.items()
        for contender, time_us in zip(("gsparse", "cublas_fp8", "cusparselt"), each, strict=True)
    ]
    tables = tabulated([*rows, *(outcome(matrix, "cublas", 16.0, **WEIGHTS) for matrix in "ab")])
    (line,) = tables["quantised_fp8"]
    expected = {"mean": "4.00", "worst": "2.00", "mode": "fp8 (1), fp8-dynamic (1)", "cusparselt": "2.00"}
    assert line.items() >= expected.items()
    assert [line["mode"] for line in tables["quantised_fp8_shapes"]] == ["fp8", "fp8-dynamic"]
    assert "quantised_dense_int4" not in tables


def test_wanda_masks_are_compared_with_random_ones_on_the_shapes_that_have_both(tabulated, outcome):
    times = {"wanda": {"a": 2.0, "b": 16.0, "c": 99.0}, "random": {"a": 2.0, "b": 4.0}}
    rows = [
        outcome(matrix, time_us=time_us, **WEIGHTS | {"pattern": pattern})
        for pattern, each in times.items()
        for matrix, time_us in each.items()
    ]
    (line,) = tabulated(rows)["weights_wanda"]
    assert line.items() >= {"matrices": "2", "mean": "2.00", "worst": "4.00"}.items()
