"""The figures of the README and the results page agree with the committed results."""

import re
import statistics
from itertools import groupby

import pytest

from gsparse.evaluation.experiments.config import load_workflow
from gsparse.evaluation.store.results import read_measurements
from gsparse.ops.spmm.boxes.plan import NAMED
from tests.manual import MANUAL, TABLES, cells_of, measured, prose_of, study, table_in, text_of

DECODING, PREFILL = ["N=1", "N=8", "N=16", "N=32", "N=64"], ["N=128", "N=256", "N=512", "N=2048"]
EVERY_WIDTH = [*DECODING, *PREFILL]
RESULTS, SPREAD, WIDTHS = "docs/evaluation/results.md", ["mean", "worst", "best"], ["N=1", "N=8", "N=32", "N=128"]


def by_default(rows, *precisions):
    return [row for row in rows if row["contender"] == "gsparse" and row["precision"] in precisions]


@pytest.mark.parametrize(
    ("name", "headings", "precisions"),
    [
        ("speedup", ["columns", *SPREAD, "losses", "failures", "mean over default"], ["fp32"]),
        ("either_precision", ["columns", *SPREAD, "median in 16 bits"], ["fp16"]),
        ("wins", ["precision", "strategy", *WIDTHS], ["fp16", "fp32", "fp64"]),
        ("preparation", ["columns", "median seconds", "most seconds", "median calls to repay"], ["fp32"]),
    ],
)
def test_a_published_table_is_the_measured_one(name, headings, precisions):
    assert table_in(RESULTS, headings) == cells_of(by_default(measured(name), *precisions), headings)


def test_the_published_means_in_other_precisions_are_the_measured_ones():
    headings = ["precision", "columns", *SPREAD, "losses", "lacking"]
    rows = by_default(measured("speedup"), "fp16", "fp64") + measured("speedup", "complex")
    assert table_in(RESULTS, headings) == cells_of(rows, headings)


def test_the_published_formats_of_cusparse_are_its_fastest():
    rows = read_measurements(TABLES.parent).query("experiment == 'collection' and contender == 'cusparse'")
    wins = rows.loc[rows["precision"] == "fp32", "plan"].str.extract("(COO|SELL|BSR)")[0].fillna("CSR").value_counts()
    phrase = "COO in {COO} of the {0} cases, CSR in {CSR}, sliced ELL in {SELL} and BSR in {BSR}"
    assert phrase.format(wins.sum(), **wins) in prose_of(RESULTS)


def test_the_published_accuracy_is_the_measured_one_and_lacks_no_case():
    headings = ["columns", "none mean", "none worst", "default mean", "default worst"]
    assert table_in(RESULTS, headings) == cells_of(measured("accuracy"), headings)
    assert {row["lacking"] for row in measured("accuracy")} == {"0"}


def test_the_published_ablation_is_the_measured_one():
    first, second = (
        cells_of(measured(name, "survey"), ["plans", *WIDTHS]) for name in ("ablation", "ablation_cusparse")
    )
    headings = ["plans", *WIDTHS, *(f"cuSPARSE {width}" for width in WIDTHS)]
    assert table_in(RESULTS, headings) == [left + right[1:] for left, right in zip(first, second, strict=True)]


def test_the_published_cost_of_compiling_is_the_measured_one():
    headings = ["nnz", "empty caches", "seconds", "seconds again", "device MB", "host MB", "kept MB"]
    *_, first = rows = measured("growth", "preparation")
    assert table_in(RESULTS, headings) == cells_of(rows, headings)
    assert f"on a machine takes {float(first['seconds']):.1f} s at a million" in prose_of("README.md")


def test_the_collection_was_planned_without_the_published_groups():
    rows = read_measurements(TABLES.parent).query("experiment == 'collection' and contender.str.startswith('gsparse')")
    assert rows["held_out"].all()
    published = {group: set(names.split(", ")) for group, names in table_in(RESULTS, ["group", "matrices"])}
    assert published == rows.groupby("group")["matrix"].agg(set).to_dict()


def test_what_is_said_never_to_win_never_won():
    tables = [measured(name, experiment) for name in ("wins", "wins_pieces") for experiment in ("collection", "survey")]
    winners = " ".join(row.get("strategy") or row["piece"] for rows in tables for row in rows)
    assert re.findall("|".join([*NAMED, "BITMAP", "SEGMENT", "nonzeros", "balanced", "merge path"]), winners) == []


@pytest.mark.parametrize(
    ("name", "headings", "left_out"),
    [
        ("speedup", ["precision", "pattern", "sparsity", *DECODING, *PREFILL], set()),
        ("serial", ["pattern", "sparsity", *DECODING], set()),
        ("memory_limit", ["sparsity", "pattern", *DECODING], {"bf16"}),
        ("baselines", ["contender", "precision", "pattern", "sparsity", *DECODING, *PREFILL], set()),
    ],
)
def test_a_published_table_of_weights_is_the_measured_one(name, headings, left_out):
    rows = [row for row in measured(f"weights_{name}", "weights") if not left_out & {*row.values()}]
    assert table_in(RESULTS, headings) == cells_of(rows, headings)


def test_the_published_table_of_quantised_weights_is_the_measured_one():
    headings = ["precision", "pattern", "sparsity", "contender", *EVERY_WIDTH]
    assert table_in(RESULTS, headings) == cells_of(measured("weights_speedup", "quantised"), headings)


@pytest.mark.parametrize(
    ("experiment", "name", "headings", "only"),
    [
        ("spgemm", "speedup", ["contender", "matrices", "lacking", *SPREAD, "losses"], {}),
        ("spgemm", "repeated", ["contender", "matrices", *SPREAD, "losses"], {}),
        ("spgemm", "compilation", ["matrix", "seconds", "seconds again"], {}),
        ("spgemm", "operators", ["operator", "cases", *SPREAD, "losses"], {}),
        ("quantised", "quantised_fp8", ["pattern", "columns", "mean", "worst", "losses", "mode", "cusparselt"], {}),
        ("other_models", "weights_speedup", ["pattern", "sparsity", "N=1", "N=16", "N=64", "N=256"], {}),
        ("paper", "first_token", ["model", "sparsity", "dense ms", "dense fp8 ms", "gsparse ms", "share of dense"], {}),
        ("quantised", "quantised_dense_int4", ["precision", "pattern", *SPREAD], {"columns": "1"}),
        ("quantised", "quantised_error", ["precision", "pattern", "sparsity", "mean"], {}),
        ("activations", "activations_fade", ["sparsity", "columns", "read", "bound", *SPREAD, "losses"], {}),
    ],
)
def test_a_table_of_another_experiment_is_the_measured_one(experiment, name, headings, only):
    rows = [row for row in measured(name, experiment) if row.items() >= only.items()]
    assert table_in(RESULTS, headings) == cells_of(rows, headings)


def test_every_larger_product_is_published_with_each_sides_outcome():
    def in_short(outcome):
        if "entries and needs" in outcome:
            return "too large"
        return "out of memory" if re.search("ALG3[^;]*Out of memory", outcome) else outcome.partition(",")[0]

    rows = measured("larger", "spgemm")
    outcomes = {(row["matrix"], row["contender"]): in_short(row["outcome"]) for row in rows}
    sizes = sorted({(int(row["products"]), row["matrix"]) for row in rows})
    sides = ["gsparse", "gsparse_none", "cuSPARSE"]
    assert table_in(RESULTS, ["matrix", "products", *sides]) == [
        [name, f"{products:,}", *(outcomes[name, side.lower()] for side in sides)] for products, name in sizes
    ]


def test_dense_int4_is_faster_on_no_shape():
    assert {(row["matrices"], row["losses"]) for row in measured("quantised_dense_int4", "quantised")} == {("7", "0")}


def test_the_published_worst_cases_are_the_measured_ones():
    headings = ["columns", "matrix", "time us", "cuSPARSE us", "speed-up"]
    ranked = sorted(
        by_default(measured("matrices"), "fp32"), key=lambda row: (int(row["columns"]), float(row["speed-up"]))
    )
    worst = [next(rows) for _, rows in groupby(ranked, lambda row: row["columns"])]
    assert table_in(RESULTS, headings) == cells_of(worst, headings)


def test_the_claims_for_reviewers_are_the_measured_ones():
    published = table_in(RESULTS, ["claim", "part", "result"])
    assert published == cells_of(measured("claims", "paper"), ["claim", "experiment", "result"])
    parts = table_in("docs/evaluation/reproduce.md", ["part", "minutes", "notes"])
    assert [part for part, *_ in parts] == load_workflow("paper").includes


def test_the_published_means_of_the_matrices_that_anyone_can_get_are_the_measured_ones():
    headings = ["columns", "matrices", *SPREAD]
    public = [row for row in measured("collection", "paper") if row["set"].startswith("collection:")]
    assert table_in(RESULTS, headings) == cells_of(public, headings)


def test_the_figures_within_sentences_are_the_measured_ones():
    case = {"pattern": "random", "sparsity": "50%", "columns": "64"}
    halves = [row for row in measured("weights_spread", "weights") if row.items() >= case.items()]
    wanda = {key: max(float(row[key]) for row in measured("weights_wanda", "weights")) - 1 for key in ("mean", "worst")}
    dense_fp8 = study("decode", "contender", "batch")["dense_fp8", "128"]["tokens_per_s"]
    fp16, bf16 = (min((row["worst"] for row in by_default(halves, name)), key=float) for name in ("fp16", "bf16"))
    phrases = [
        re.search(r"geometric mean of the scale is \d\.\d+", text_of("results/h100/collection.md"))[0],
        f"it gains least, {fp16} in fp16 and {bf16} in bf16",
        "at most {mean:.0%} longer than that of random masks, and the worst case takes {worst:.0%}".format(**wanda),
        f"faster at batch 128**, at {float(dense_fp8):.0f} tokens",
    ]
    assert [phrase for phrase in phrases if phrase not in prose_of(RESULTS)] == []


SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def perplexities(model):
    rows = study("perplexity", "model", "method", "sparsity", folder="cpu")
    return {key[1:]: row for key, row in rows.items() if key[0] == model}


@pytest.mark.parametrize(("model", "name"), [(SMOLLM, "SmolLM2"), (GPT2, "GPT-2")])
def test_the_published_methods_of_pruning_are_the_measured_ones(model, name):
    rows, columns = perplexities(model), ("perplexity", "other_perplexity")
    published = table_in(RESULTS, [name, "WikiText, 50%", "WikiText, 2:4", "code, 50%", "code, 2:4"])
    assert published == [
        [method, *(rows[method, "0" if method == "dense" else each][key] for key in columns for each in ("0.5", "2:4"))]
        for method in ("dense", "wanda", "sparsegpt", "admm", "admm+recover", "admm+recover+fp8")
    ]
    for each in "0.5", "2:4":
        before, after = (float(rows[f"admm+recover{end}", each]["perplexity"]) for end in ("", "+fp8"))
        assert after <= 1.02 * before
    assert max(float(row["logit_difference"] or 0) for row in rows.values()) == 0


def test_the_published_quality_beside_speed_is_the_measured_one():
    rows, widths = perplexities(SMOLLM), ["N=1", "N=16", "N=256", "N=2048"]
    speeds = {
        (row["precision"], row["pattern"], row["contender"]): [row[each] for each in widths]
        for experiment in ("weights", "quantised")
        for row in measured("weights_speedup", experiment)
        if row["sparsity"] in ("0%", "50%")
    }
    forms = {
        "dense fp16": ("0", ["1.00"] * 4),
        "dense FP8": ("0", speeds["fp8 x fp16", "2:4", "cublas_fp8"]),
        "dense int4": ("0", speeds["int4 x bf16", "random", "torch_int4"]),
        "50%": ("0.5", speeds["fp16", "random", "gsparse"]),
        "50% in FP8": ("0.5", speeds["fp8 x fp16", "random", "gsparse"]),
        "2:4": ("2:4", speeds["fp16", "2:4", "gsparse"]),
        "2:4 in FP8": ("2:4", speeds["fp8 x fp16", "2:4", "gsparse"]),
        "2:4 in int4": ("2:4", speeds["int4 x fp16", "2:4", "gsparse"]),
    }
    published = table_in(RESULTS, ["weights", "method", "WikiText", "code", *widths])
    assert [form for form, *_ in published] == list(forms)
    for form, method, *cells in published:
        sparsity, speed_ups = forms[form]
        assert cells == [rows[method, sparsity]["perplexity"], rows[method, sparsity]["other_perplexity"], *speed_ups]


def test_the_published_perplexities_of_the_simple_methods_are_the_measured_ones():
    rows = perplexities(SMOLLM)

    def table(*methods):
        sparsities = [sparsity for method, sparsity in rows if method == methods[-1]]
        return [[each, *(rows[method, each]["perplexity"] for method in methods)] for each in sparsities]

    dense, bits = rows["dense", "0"]["perplexity"], ["int8", "int4", "int4-g32"]
    assert table_in(RESULTS, ["sparsity", "magnitude", "wanda"]) == [["0", dense, dense], *table("magnitude", "wanda")]
    assert table_in(RESULTS, ["sparsity", "unquantised", *bits]) == table("wanda", *(f"wanda+{each}" for each in bits))
    assert table_in(RESULTS, ["activations", "perplexity"]) == [["0", dense], *table("activations")]


def test_the_published_decoding_speeds_are_the_measured_ones():
    rows, settings = study("decode", "model", "sparsity", "batch", "contender", "prompt"), load_workflow("decode").study
    rows = {key[:-1]: row for key, row in rows.items() if key[-1] == str(settings.prompt)}

    def speed(*case):
        if (*case, "gsparse") not in rows:
            return ""
        dense, ours = rows[*case, "dense"], rows[*case, "gsparse"]
        assert ours["status"] == "verified"
        rate = float(ours["tokens_per_s"])
        ratio = f"{rate / float(dense['tokens_per_s']):.2f}" if dense["tokens_per_s"] else f"dense {dense['status']}"
        return f"{rate:.0f} ({ratio})"

    def line(*case):
        ours = rows[*case, "8", "gsparse"]
        costs = [f"{float(ours['converted_share']):.0%}", f"{float(ours['convert_s']):.0f}"]
        return [*case, *(speed(*case, str(batch)) for batch in settings.batches), *costs]

    headings = ["model", "sparsity", "batch 1", "batch 8", "batch 32", "batch 128", "memory", "conversion, s"]
    expected = [line(model, sparsity) for model in settings.models for sparsity in settings.sparsities]
    assert table_in(RESULTS, headings) == expected


def test_the_published_expert_caches_are_the_measured_ones():
    rows = study("experts", "cache", "policy", "experts")
    expected = [
        [
            *(f"{100 * float(size):g}%", policy, form, f"{float(row['hit_rate']):.1%}"),
            *(f"{int(row['bytes_per_token']) / 1e6:.0f}", f"{float(row['us_per_token']) / 1e3:.2f}"),
        ]
        for (size, policy, form), row in rows.items()
    ]
    published = table_in(RESULTS, ["cache", "policy", "experts", "hits", "MB a token", "ms a token"])
    assert sorted(published) == sorted(expected)
    assert {row["verified"] for row in rows.values()} == {"True"}

    shares_of_the_gap = []
    for size in sorted((size for size, policy, _ in rows if policy == "oracle"), key=float):
        policies = ("lru", "frequency", "predictor", "oracle")
        lru, unfitted, fitted, oracle = (float(rows[size, policy, "dense"]["us_per_token"]) for policy in policies)
        assert max(fitted, unfitted) < lru
        shares_of_the_gap.append((lru - fitted) / (lru - oracle))
    assert "closes {:.0%}, {:.0%} and {:.0%} of".format(*shares_of_the_gap) in prose_of(RESULTS)


def test_the_published_solver_times_are_the_measured_ones():
    rows = study("solver", "side", "contender")
    assert {row["status"] for row in rows.values()} == {"verified"}
    expected, gains = [], []
    for side in dict.fromkeys(side for side, _ in rows):
        cupy, operator, own = sides = [rows[side, each] for each in ("cupy", "gsparse", "gsparse_cg")]
        assert cupy["iterations"] == operator["iterations"]
        times = [each["solve_ms"] for each in sides]
        expected.append([side, cupy["iterations"], *times, cupy["host_us"], operator["host_us"]])
        gains.append(float(cupy["solve_ms"]) / float(own["solve_ms"]))
    solves = ["CuPy ms", "with an operator, ms", "gsparse.cg ms"]
    assert table_in(RESULTS, ["side", "iterations", *solves, "host us, CuPy", "host us, gsparse"]) == expected
    mean = f"{statistics.geometric_mean(gains):.2f}"
    assert f"is {mean} times as fast as CuPy's solver" in prose_of(RESULTS)
    assert f"#conjugate-gradients) | {mean} |" in text_of("README.md")


def test_the_published_costs_of_preparing_a_model_are_the_measured_ones():
    rows, sizes = study("model_preparation", "step", "case"), ("stored_bytes", "gpu_peak_bytes", "host_peak_bytes")
    assert {row["status"] for row in rows.values()} == {"verified"}
    assert table_in(RESULTS, ["checkpoint", "seconds", "stored GB", "GPU peak GB", "host peak GB"]) == [
        [case, row["seconds"], *(f"{int(row[each]) / 1e9:.2f}" for each in sizes)]
        for (step, case), row in rows.items()
        if step == "load"
    ]
    error = max(float(rows["convert", case]["error"]) for case in ("0.5", "2:4"))
    seconds = (float(rows["prune", method]["seconds"]) for method in ("sparsegpt", "admm"))
    assert f"by at most {error:.2%} in Euclidean norm" in prose_of(RESULTS)
    assert "takes {:.1f} s with SparseGPT and {:.1f} s with ADMM".format(*seconds) in prose_of(RESULTS)


def test_the_published_host_overheads_are_the_measured_ones():
    rows = study("overhead", "benchmark", "case")
    assert {row["status"] for row in rows.values()} == {"verified"}
    expected = [[*case, f"{float(row['time_us']):,.0f}"] for case, row in rows.items()]
    assert table_in(RESULTS, ["benchmark", "case", "microseconds"]) == expected


@pytest.mark.parametrize("name", ["decode", "experts", "model_preparation", "overhead", "solver"])
def test_a_study_ran_on_the_gpu_that_the_page_names(name):
    ((gpu,),) = study(name, "gpu")
    assert f"measured on an {gpu}" in prose_of(RESULTS)


def test_no_other_page_of_the_manual_repeats_a_claimed_figure():
    """The pages with other results have figures of their own, which may be equal by chance."""
    figures = {figure for row in measured("claims", "paper") for figure in re.findall(r"\d+\.\d+", row["result"])}
    # Printouts and the spreads of masks hold no speed-ups.
    prose = {page: re.sub(r"(?s)```text.*?```|\| sparsity \| mask \|.*", "", text_of(page)) for page in MANUAL}
    repeated = {page: figures & set(re.findall(r"\d+\.\d+", prose[page])) for page in MANUAL}
    assert repeated[RESULTS]
    assert [page for page in MANUAL if repeated[page] and not text_of(page).startswith("# Results")] == []


@pytest.mark.parametrize("page", ["README.md", RESULTS])
def test_the_figures_come_with_their_gpu_and_their_number_of_matrices(page):
    prose = prose_of(page)
    for row in measured("speedup"):
        assert f"{row['matrices']} matrices" in prose
        assert row["setting"].split(",")[0] in prose


def test_every_measured_matrix_is_named_with_its_origin():
    section = text_of(RESULTS).partition("### The matrices")[2]
    assert {row["matrix"] for row in measured("matrices")} <= set(re.findall(r"[\w-]+", section))


def test_the_readme_quotes_measured_claims():
    claims = {row["claim"]: row["result"] for row in measured("claims", "paper")}
    quoted = {claim: result for claim, result, _ in table_in("README.md", ["speed-up", "result", "see"])}
    assert quoted
    assert quoted.items() <= claims.items()
    assert f"It is {claims['The collection over cuSPARSE, N=1 to 128']} times as fast" in text_of("README.md")
