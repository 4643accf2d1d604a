"""The experiments' code, on tiny cases whose times mean nothing, and the figures published from it."""

import csv
import statistics
import weakref
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pytest
import torch

from gsparse.core.errors import PlanError
from gsparse.evaluation.models import decode, gcn, perplexity
from gsparse.evaluation.models.__main__ import main
from gsparse.evaluation.store.ledger import record
from gsparse.matrices.sources import parse_source
from gsparse.torch import SparseMatrix
from gsparse.torch.weights import HostWeights
from tests.test_docs import ROOT, table_in, text_of
from tests.torch.tiny import config_of

GRAPH = str(ROOT / "matrix_example" / "mycielskian8.mtx")
PERPLEXITIES = ROOT / "results" / "cpu" / "perplexity.csv"
ON_CPU = decode.Setting(torch.device("cpu"), prompt=4, output=3, compiler=None, dtype=torch.float32)


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def tiny(monkeypatch):
    config = config_of("llama", width=256, depth=1, initializer_range=0.02, num_key_value_heads=4).to_dict()
    monkeypatch.setitem(decode.MODELS, "tiny", config)


@pytest.mark.parametrize(("name", "billions"), [("Llama-3.1-8B", 8.03), ("OPT-30B", 29.97)])
def test_the_architectures_have_their_full_size(name, billions):
    model = decode.random_model(name, decode.Setting(torch.device("meta")))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)


@pytest.mark.usefixtures("tiny")
def test_decode_gives_a_verified_row_for_each_side_and_batch():
    rows = list(decode.rows(["tiny"], ["2:4"], [1, 2], ON_CPU))
    assert list(rows[0])[:8] == [*decode.KEY, "tokens_per_s", "ttft_ms", "weight_bytes", "peak_bytes"]
    assert [(row["contender"], row["batch"]) for row in rows] == [
        ("dense", 1),
        ("dense", 2),
        ("gsparse", 1),
        ("gsparse", 2),
    ]
    assert {(row["status"], row["weights"], row["gpu"]) for row in rows} == {("verified", "seeded random", "cpu")}
    assert rows[2]["weight_bytes"] < 0.6 * rows[0]["weight_bytes"]
    assert (rows[2]["converted_layers"], rows[2]["converted_share"]) == ("7 of 8", "0.531")


@pytest.mark.usefixtures("tiny")
def test_a_wrong_side_and_one_that_does_not_fit_get_no_time(monkeypatch):
    generate, multiply = decode.generate, HostWeights.multiply

    def fitting_one_sequence(model, prompts, *rest):
        if len(prompts) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(model, prompts, *rest)

    monkeypatch.setattr(decode, "generate", fitting_one_sequence)
    monkeypatch.setattr(HostWeights, "multiply", lambda *arguments: -multiply(*arguments))
    rows = list(decode.rows(["tiny"], ["0.5"], [2, 1], ON_CPU))
    assert [row["status"] for row in rows] == ["out of memory", "verified", "out of memory", "wrong"]
    assert [bool(row["tokens_per_s"]) for row in rows] == [False, True, False, False]


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("step", ["sparsify", "generate"])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("CUDA error: out of memory"), "out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "out of memory"),
        (PlanError("no plan works for these weights: cuda:0 is out of memory"), "out of memory"),
        (RuntimeError("the compiler gave up\nat length"), "failed: the compiler gave up"),
    ],
)
def test_a_case_that_fails_is_recorded_and_the_run_goes_on(step, error, status, monkeypatch):
    monkeypatch.setattr(decode, step, Mock(wraps=getattr(decode, step), side_effect=chain([error], repeat(DEFAULT))))
    statuses = [row["status"] for row in decode.rows(["tiny"], ["0.5", "2:4"], [1], ON_CPU)]
    assert statuses.pop(step == "sparsify") == status
    assert statuses == ["verified"] * 3


@pytest.mark.usefixtures("tiny")
def test_a_run_that_was_cut_off_keeps_its_rows_and_goes_on_from_them(tmp_path, monkeypatch):
    generate = Mock(
        wraps=decode.generate, side_effect=[DEFAULT, DEFAULT, RuntimeError(), KeyboardInterrupt, *[DEFAULT] * 2]
    )
    monkeypatch.setattr(decode, "generate", generate)
    monkeypatch.setattr(decode, "Setting", lambda place: ON_CPU)
    command = ["decode", "--models=tiny", "--sparsities=0.5", "--batches", "1", "2", "--device=cpu"]
    command += ["--results", str(tmp_path)]
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        main(command)
    before = read(tmp_path / "decode.csv")
    main([*command, "--skip-measured"])
    after = read(tmp_path / "decode.csv")
    assert (len(before), before[:2], generate.call_count) == (3, after[:2], 6)
    assert [row["status"] for row in after] == ["verified"] * 4


@pytest.mark.usefixtures("tiny")
def test_a_model_is_freed_before_the_next_is_built(monkeypatch):
    built, alive, random_model = [], [], decode.random_model

    def counted(*arguments):
        alive.append(sum(each() is not None for each in built))
        model = random_model(*arguments)
        built.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(decode, "random_model", counted)
    list(decode.rows(["tiny"], ["0.5", "2:4"], [1], ON_CPU))
    assert alive == [0] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("tiny", "untimed")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decode_with_compiled_blocks(device):
    rows = decode.rows(["tiny"], ["0.5"], [2], decode.Setting(torch.empty(0, device=device).device, 4, 6))
    assert [row["status"] for row in rows] == ["verified"] * 2


def test_gcn_writes_a_row_for_each_contender(tmp_path, monkeypatch):
    monkeypatch.setitem(gcn.CONTENDERS, "pyg", lambda graph, place: __import__("no_such_package"))
    monkeypatch.setitem(gcn.CONTENDERS, "transposed", lambda graph, place: SparseMatrix(graph[::-1]))
    main(["gcn", "--graphs", GRAPH, "--hidden", "8", "--device", "cpu", "--results", str(tmp_path)])
    rows = read(tmp_path / "gcn.csv")
    assert list(rows[0])[:4] == ["graph", "hidden", "contender", "epoch_us"]
    assert [row["status"] for row in rows] == ["verified", "verified", "no_such_package is not installed", "wrong"]
    assert [bool(row["epoch_us"]) for row in rows] == [True, True, False, False]


@pytest.mark.parametrize("contender", gcn.CONTENDERS)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_each_contender_trains_on_a_directed_graph(contender, device, monkeypatch):
    if contender == "pyg":
        pytest.importorskip("torch_geometric")
    monkeypatch.setattr(gcn, "CONTENDERS", {contender: gcn.CONTENDERS[contender]})
    load = gcn.sources.load
    monkeypatch.setattr(gcn.sources, "load", lambda source: gcn.scipy.sparse.triu(load(source), format="csr"))
    (row,) = gcn.rows([parse_source(GRAPH)], [16], torch.empty(0, device=device).device)
    assert row["status"] == "verified"


@pytest.mark.usefixtures("data")
def test_the_suite_holds_the_graphs():
    assert [gcn.graph_named(name).name for name in gcn.GRAPHS] == list(gcn.GRAPHS)


def test_a_rerun_replaces_its_own_rows_and_keeps_the_others(tmp_path):
    record(tmp_path / "table.csv", ["batch"], [{"batch": 1, "time": 5}, {"batch": 8, "time": 6}])
    record(tmp_path / "table.csv", ["batch"], [{"batch": 1, "time": 7}])
    assert [(row["batch"], row["time"]) for row in read(tmp_path / "table.csv")] == [("1", "7"), ("8", "6")]


def test_a_row_of_another_gpu_replaces_none(tmp_path):
    for gpu in ("A100", "H100", "A100"):
        record(tmp_path / "table.csv", ["batch"], [{"batch": 1, "gpu": gpu}])
    assert [row["gpu"] for row in read(tmp_path / "table.csv")] == ["A100", "H100"]


def test_the_published_perplexities_are_the_measured_ones():
    measured = {(row["sparsity"], row["method"]): row["perplexity"] for row in read(PERPLEXITIES)}
    expected = [[each, measured[each, "magnitude"], measured[each, "wanda"]] for each in perplexity.SPARSITIES]
    dense = ["0", *[measured["0", "dense"]] * 2]
    assert table_in("docs/torch.md", ["sparsity", "magnitude", "wanda"]) == [dense, *expected]
    assert max(float(row["logit_difference"] or 0) for row in read(PERPLEXITIES)) == 0


def decoding_table():
    rows = {tuple(row[column] for column in decode.KEY): row for row in read(ROOT / "results" / "h100" / "decode.csv")}

    def speeds(model, batch, sparsity):
        dense, ours = (rows[model, str(batch), sparsity, contender] for contender in decode.CONTENDERS)
        assert ours["status"] == "verified"
        rate = float(ours["tokens_per_s"])
        ratio = f"{rate / float(dense['tokens_per_s']):.2f}" if dense["tokens_per_s"] else f"dense {dense['status']}"
        return f"{rate:.0f} ({ratio})"

    def line(model, sparsity):
        dense, ours = (rows[model, "8", sparsity, contender] for contender in decode.CONTENDERS)
        first = f"{float(ours['ttft_ms']) / float(dense['ttft_ms']):.2f}"
        costs = [first, f"{float(ours['converted_share']):.0%}", f"{float(ours['convert_s']):.0f}"]
        return [model, sparsity, *(speeds(model, batch, sparsity) for batch in decode.BATCHES), *costs]

    return [line(model, sparsity) for model in decode.MODELS for sparsity in decode.SPARSITIES]


def test_the_published_decoding_speeds_are_the_measured_ones():
    header = ["model", "sparsity", "batch 1", "batch 8", "batch 32", "first token", "memory", "conversion, s"]
    assert table_in("docs/torch.md", header) == decoding_table()


def test_the_published_gcn_speed_ups_are_the_measured_ones():
    rows = read(ROOT / "results" / "h100" / "gcn.csv")
    times = {(row["graph"], int(row["hidden"]), row["contender"]): float(row["epoch_us"]) for row in rows}
    graphs = list(dict.fromkeys(row["graph"] for row in rows))
    cases = [(graph, hidden) for graph in graphs for hidden in gcn.HIDDEN]
    assert all(times[*case, "torch.sparse"] < times[*case, "pyg"] for case in cases)
    ratios = {case: times[*case, "torch.sparse"] / times[*case, "gsparse"] for case in cases}
    expected = [[graph, *(f"{ratios[graph, hidden]:.2f}" for hidden in gcn.HIDDEN)] for graph in graphs]
    assert table_in("docs/torch.md", ["graph", *(f"hidden {hidden}" for hidden in gcn.HIDDEN)]) == expected
    prose = " ".join(text_of("docs/torch.md").split())
    mean = statistics.geometric_mean(ratios.values())
    assert graphs == list(gcn.GRAPHS)
    assert f"geometric mean of {mean:.2f}" in prose
    assert all(row["gpu"] in prose for row in rows)


@pytest.mark.slow
def test_a_real_model_keeps_its_logits_and_has_the_published_perplexity(data, monkeypatch):
    monkeypatch.setattr(perplexity, "METHODS", ["magnitude"])
    dense, published = read(PERPLEXITIES)[:2]
    rows = list(perplexity.rows(dense["model"], str(data / "inputs" / "wikitext2.txt"), [published["sparsity"]]))
    assert float(rows[1]["logit_difference"]) < 1e-3
    for row, expected in zip(rows, (dense, published), strict=True):
        assert float(row["perplexity"]) == pytest.approx(float(expected["perplexity"]), rel=1e-3)
