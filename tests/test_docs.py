import csv
import re
from itertools import groupby
from pathlib import Path

import pytest

from gsparse.evaluation.experiments.config import load_workflow
from gsparse.evaluation.store.results import read_measurements
from gsparse.ops.spmm.boxes.parts import Geometry
from gsparse.ops.spmm.boxes.plan import NAMED
from gsparse.runtime.devices import open_device

ROOT = Path(__file__).parents[1]
TABLES = ROOT / "results" / "h100" / "tables"
DECODING, PREFILL = ["N=1", "N=8", "N=16", "N=32", "N=64"], ["N=128", "N=256", "N=512", "N=2048"]
RESULTS, SPREAD, WIDTHS = "docs/results.md", ["mean", "worst", "best"], ["N=1", "N=8", "N=32", "N=128"]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def table_in(page, headings):
    """The rows of the page's one table with just these headings."""
    blocks = (
        lines for is_table, lines in groupby(text_of(page).splitlines(), lambda line: line[:1] == "|") if is_table
    )
    tables = [[[cell.strip(" `") for cell in line.strip("|").split("|")] for line in block] for block in blocks]
    (rows,) = [rows for header, _, *rows in tables if header == headings]
    return rows


def measured(name, experiment="collection"):
    return list(csv.DictReader((TABLES / experiment / f"{name}.csv").read_text().splitlines()))


def cells_of(rows, headings):
    return [[row[heading] for heading in headings] for row in rows]


def by_default(rows, *precisions):
    return [row for row in rows if row["contender"] == "gsparse" and row["precision"] in precisions]


@pytest.mark.parametrize(
    ("name", "headings", "precisions"),
    [
        ("speedup", ["columns", *SPREAD, "losses", "failures", "mean over default"], ["fp32"]),
        ("speedup", ["precision", "columns", *SPREAD, "losses", "lacking"], ["fp16", "fp64"]),
        ("either_precision", ["columns", *SPREAD, "median in 16 bits"], ["fp16"]),
        ("wins", ["precision", "strategy", *WIDTHS], ["fp16", "fp32", "fp64"]),
        ("wins_pieces", ["piece", *WIDTHS], ["fp32"]),
        ("preparation", ["columns", "median seconds", "most seconds", "median calls to repay"], ["fp32"]),
    ],
)
def test_a_published_table_is_the_measured_one(name, headings, precisions):
    assert table_in(RESULTS, headings) == cells_of(by_default(measured(name), *precisions), headings)


@pytest.mark.parametrize(("name", "by"), [("accuracy", "columns"), ("accuracy_groups", "group")])
def test_the_published_accuracy_is_the_measured_one_and_lacks_no_case(name, by):
    headings = [by, "none mean", "none worst", "default mean", "default worst"]
    assert table_in(RESULTS, headings) == cells_of(measured(name), headings)
    assert {row["lacking"] for row in measured(name)} == {"0"}


def test_the_published_ablation_is_the_measured_one():
    first, second = (
        cells_of(measured(name, "survey"), ["plans", *WIDTHS]) for name in ("ablation", "ablation_cusparse")
    )
    headings = ["plans", *WIDTHS, *(f"cuSPARSE {width}" for width in WIDTHS)]
    assert table_in(RESULTS, headings) == [left + right[1:] for left, right in zip(first, second, strict=True)]


def test_the_published_cost_of_compiling_is_the_measured_one():
    headings = ["nnz", "empty caches", "seconds", "seconds again", "device MB", "host MB", "kept MB"]
    cold, *_, first = rows = measured("growth", "preparation")
    assert table_in(RESULTS, headings) == cells_of(rows, headings)
    quoted = f"{float(first['seconds']):.0f} s in all at a million nonzeros, against {float(cold['seconds']):.1f} s"
    assert quoted in text_of("README.md")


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


@pytest.mark.parametrize(
    ("experiment", "name", "headings", "only"),
    [
        ("spgemm", "speedup", ["contender", "matrices", "lacking", *SPREAD, "losses"], {}),
        ("spgemm", "repeated", ["contender", "matrices", *SPREAD, "losses"], {}),
        ("spgemm", "compilation", ["matrix", "seconds", "seconds again"], {}),
        ("spgemm", "operators", ["operator", "cases", *SPREAD, "losses"], {}),
        ("quantised", "weights_speedup", ["contender", "precision", "pattern", "sparsity", *DECODING[:3]], {}),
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
    published = table_in("docs/artifact.md", ["claim", "part", "expected result"])
    assert published == cells_of(measured("claims", "paper"), ["claim", "experiment", "result"])
    assert [part for part, *_ in table_in("docs/artifact.md", ["part", "minutes", ""])] == load_workflow(
        "paper"
    ).includes


def test_the_published_means_of_the_matrices_that_anyone_can_get_are_the_measured_ones():
    headings = ["columns", "matrices", *SPREAD]
    public = [row for row in measured("collection", "paper") if row["set"].startswith("collection:")]
    assert table_in(RESULTS, headings) == cells_of(public, headings)


def test_the_figures_within_sentences_are_the_measured_ones():
    boyd = {
        row["precision"]: float(row["cuSPARSE us"])
        for row in by_default(measured("matrices"), "fp16", "fp32")
        if (row["matrix"], row["columns"]) == ("BOYD2_kkt", "8")
    }
    halves = [
        row for row in measured("weights_spread", "weights") if (row["sparsity"], row["columns"]) == ("50%", "64")
    ]
    fp16, bf16 = (min((row["worst"] for row in by_default(halves, name)), key=float) for name in ("fp16", "bf16"))
    phrases = [
        f"at 8 columns it takes {boyd['fp16']:,.0f} us on BOYD2_kkt",
        f"the best algorithm in fp32 takes {boyd['fp32']:.0f} us",
        re.search(r"scale's geometric mean is \d\.\d+", text_of("results/h100/collection.md"))[0],
        f"takes {float(measured('growth', 'preparation')[-1]['seconds']):.0f} s, since CuPy",
        f"it gains least, {fp16} in fp16 and {bf16} in bf16",
    ]
    assert [phrase for phrase in phrases if phrase not in " ".join(text_of(RESULTS).split())] == []


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_figures_come_with_their_gpu_and_their_number_of_matrices(page):
    prose = " ".join(text_of(page).split())
    for row in measured("speedup"):
        assert f"{row['matrices']} matrices" in prose
        assert row["setting"].split(",")[0] in prose


def test_every_measured_matrix_is_named_with_its_origin():
    section = text_of("docs/results.md").partition("### The matrices")[2]
    assert {row["matrix"] for row in measured("matrices")} <= set(re.findall(r"[\w-]+", section))


def test_the_named_strategies_are_described_as_they_describe_themselves():
    described = [[name, part.described(Geometry(1, 256))] for name, part in NAMED.items()]
    assert table_in("docs/boxes.md", ["strategy", "plan"]) == described


def test_the_readme_quotes_measured_claims():
    claims = {row["claim"]: row["result"] for row in measured("claims", "paper")}
    quoted = {claim: result for claim, result, _ in table_in("README.md", ["speed-up", "result", "see"])}
    assert quoted
    assert quoted.items() <= claims.items()
    assert f"It is {claims['The collection over cuSPARSE, N=1 to 128']} times as fast" in text_of("README.md")


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readmes_example_multiplies(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("gsparse.api.compiling.open_device", lambda name: open_device("emulator"))
    names = {}
    exec(re.search(r"```python\n(.*?)```", text_of("README.md"), re.DOTALL)[1], names)
    assert names["C"][:, 0] == pytest.approx(names["A"].sum(axis=1))
