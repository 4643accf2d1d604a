import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gsparse
from gsparse import cli
from gsparse.cli import prune
from gsparse.cli.display import Result, description_of, table_of
from gsparse.evaluation.experiments.config import CONF
from gsparse.evaluation.store.records import Outcome, Record

MATRIX = "%%MatrixMarket matrix coordinate real general\n3 4 3\n1 1 1.5\n2 4 -2\n3 2 {}\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a.mtx, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    Path("a.mtx").write_text(MATRIX.format(3))

    def run(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["gsparse", *arguments])
        try:
            main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["ma matrice é.mtx", "a,b (1) ${x}'s=.mtx"])
def test_one_matrix_is_described_and_nothing_is_left_behind(command, device_name, name):
    Path("a.mtx").rename(name)
    status, out, _ = command(cli.main, f"matrix={name}", "columns=8", "strategy=warp_total", f"device={device_name}")
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert status == 0
    assert "3 x 4, 3 nonzeros" in lines["matrix"]
    assert lines["error"].endswith("verified")
    assert ("Nothing was timed" if device_name == "emulator" else "speed-up") in lines["time"]
    assert "__global__" in Path(lines["source"]).read_text()
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    "arguments",
    [
        ["plan=segments", "plan.block=null", "plan.warp=SEGMENT"],
        ["plan=mon plan.yaml"],
        ["plan={thread: nonzeros(8) BITMAP, warp: SEGMENT}"],
        ["plan.parts=[{thread: nonzeros(8), warp: SEGMENT}]"],
    ],
)
def test_a_plan_may_be_written_in_any_of_four_ways(command, arguments):
    Path("mon plan.yaml").write_text("thread: nonzeros(8)\nwarp: SEGMENT\n")
    status, out, _ = command(cli.main, "matrix=a.mtx", "device=emulator", *arguments)
    assert status == 0
    assert "): thread nonzeros(8) BITMAP, then warp SEGMENT\n" in out


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("operator=spmv", {"problem": "columns=1, fp32"}),
        ("operator=spgemm explain=true", {"problem": "A A^T", "result": "3 entries from 3 products", "Filling,": "us"}),
        ("quantize=int4", {"problem": "int4 x fp16", "plan": "int4", "rounding": "int4 changes the matrix by 0.0"}),
    ],
)
def test_other_operators_and_quantised_weights_take_the_same_path(command, device_name, setting, expected):
    status, out, _ = command(cli.main, "matrix=a.mtx", *setting.split(), f"device={device_name}")
    lines = dict(line.split(maxsplit=1) for line in out.splitlines() if line)
    assert status == 0
    assert all(text in lines[label] for label, text in expected.items()), out
    assert lines["error"].endswith("verified")
    assert ("Nothing was timed" if device_name == "emulator" else "speed-up") in lines["time"]


def test_a_key_of_a_plan_can_be_swept(command):
    status, out, _ = command(cli.main, "-m", "matrix=a.mtx", "device=emulator", "plan.warp=rows(1),rows(2) TOTAL")
    assert (status, re.findall(r"warp rows\((.)\)", out)) == (0, ["1", "2"])


def test_the_example_plans_work_and_the_help_names_them(command):
    names = sorted(path.stem for path in (CONF / "plan").iterdir())
    sweep = ["-m", "matrix=a.mtx", "precision=fp16", "device=emulator", f"plan={','.join(names)}"]
    status, out, _ = command(cli.main, *sweep)
    assert (status, out.count(" yes ")) == (0, len(names))
    assert all(name in command(cli.main, "--help")[1] for name in names)


def test_the_explanation_ranks_the_plan_that_no_effort_takes(command):
    status, out, _ = command(cli.main, "matrix=a.mtx", "device=emulator", "effort=none", "explain=true")
    explanation, _, description = out.rpartition("\nmatrix ")
    assert status == 0
    assert description.partition("\nplan")[2].splitlines()[0].strip() in explanation


def test_a_sweep_gathers_one_table_and_goes_on_past_a_failure(command):
    Path("b c.mtx").write_text(MATRIX.format(1e6))
    sweep = ["matrix=b c.mtx,a.mtx", "precision=fp16,fp32", "strategy=warp_total", "device=emulator", "-m"]
    status, out, err = command(cli.main, *sweep)
    rows = [line.split() for line in out.splitlines()[2:6]]
    assert [(row[0], row[2], "yes" in row) for row in rows] == [
        ("b_c", "fp16", False),
        ("b_c", "fp32", True),
        ("a", "fp16", True),
        ("a", "fp32", True),
    ]
    assert "Nothing was timed" in out
    assert status == 1
    assert "b c.mtx: the matrix holds 1e+06, which overflows fp16" in err
    assert sorted(path.name for path in Path().iterdir()) == ["a.mtx", "b c.mtx"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["columns=8"], "matrix is not set"),
        (["a.mtx"], "matrix=a.mtx"),
        (["matrix="], "is empty"),
        (["matrix=missing.mtx"], "missing.mtx: no such file"),
        (["matrix=a.mtx", "colums=8"], "colums"),
        (["matrix=a.mtx", "columns=0"], "columns must be"),
        (["matrix=a.mtx", "columns=many"], "many"),
        (["matrix=a.mtx", "columns=8,32"], "-m"),
        (["matrix=a.mtx", "precision=fp8"], "fp16, bf16"),
        (["matrix=a.mtx", "strategy=fastest"], "warp_total"),
        (["matrix=a.mtx", "device=tpu"], "tpu"),
        (["matrix=a.mtx", "device=cuda:99"], "GPU"),
        (["matrix=a.mtx", "layout=diagonal"], "diagonal"),
        (["matrix=a.mtx", "operator=sddmm"], "spmv, spmm, spgemm"),
        (["matrix=a.mtx", "operator=spgemm", "columns=8"], "spgemm has no columns"),
        (["matrix=a.mtx", "operator=spgemm", "deterministic=true"], "deterministic does not apply"),
        (["matrix=a.mtx", "quantize=int4-g48"], "groups of 48"),
        (["matrix=a.mtx", "quantize=int8", "precision=fp32"], "fp16 or bf16"),
        (["matrix=a.mtx", "effort=sample"], "none, default, full"),
        (["matrix=a.mtx", "plan=nothing"], "short_and_long"),
        (["matrix=a.mtx", "plan=null"], "no config 'plan/null'"),
        (["matrix=a.mtx", "plan=mine.yaml"], "no file"),
        (["matrix=a.mtx", "plan=a.mtx"], "a.mtx is not YAML"),
        (["matrix=a.mtx", "plan={warp: rows(1), warp: rows(2)}"], "duplicate key warp"),
        (["matrix=a.mtx", "plan={parts: &a [*a]}"], "plan is "),
        (["matrix=a.mtx", f"plan.parts={'[' * 2000}{']' * 2000}"], "nested too deeply"),
        (["matrix=a.mtx", "plan={}"], "must hold keys"),
        (["matrix=a.mtx", "plan={warp: rows(1)"], "not YAML"),
        (["matrix=a.mtx", "plan.wrap=rows(1)"], "unknown key 'wrap'"),
        (["matrix=a.mtx", "plan.thread=nonzeros(8) TOTAL"], "BITMAP, not by TOTAL"),
        (["matrix=a.mtx", "plan=tensor_cores"], "fp16 or bf16"),
        (["matrix=a.mtx", "plan=segments", "plan.atomics=true", "deterministic=true", "device=emulator"], "atomics"),
        (["-m", "matrix=a.mtx", "colums=8,32"], "colums"),
        (["matrix=a.mtx", "export=."], "not an empty folder"),
        (["matrix=a.mtx", "export="], "is empty"),
        (["matrix=a.mtx", "export=new", "operator=spgemm"], "spgemm cannot be exported"),
        (["matrix=a.mtx", "export=new", "precision=all"], "one program"),
        (["-m", "matrix=a.mtx", "export=new", "columns=1,8"], "one program"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, cause):
    status, out, err = command(cli.main, *arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err


def test_a_timed_result_stands_beside_cusparse():
    fields = {"rows": 3, "cols": 4, "nnz": 3, "error": 0.1, "time_us": 2.0, "verified": True, "gpu": "GPU A"}
    record = Record(experiment="cli", matrix="007", columns=8, precision="fp32", contender="gsparse", **fields)
    result = Result(Outcome(record), cusparse_us=5.0)
    assert "2.00 us; cuSPARSE at its best 5.00 us; speed-up 2.50" in description_of(result)
    cells = table_of([result]).splitlines()[2].split()
    assert (cells[0], cells[-3:]) == ("007", ["2.00", "5.00", "2.50"])


def test_the_package_runs_as_a_module_and_explains_itself(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(gsparse.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "-m", "gsparse"], cwd=tmp_path, env=environment, text=True)
    assert "gsparse matrix=FILE" in printed


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_format_holds_the_same_pruned_weights(command, precision):
    outputs = [f"poids élagués.{suffix}" for suffix in ("safetensors", "npz", "mtx")]
    for output in outputs:
        assert command(prune.main, "shape=16x32", "pattern=2:4", f"precision={precision}", f"output={output}")[0] == 0
    first, *others = (gsparse.read(output).toarray() for output in outputs)
    assert ((first.reshape(-1, 4) != 0).sum(axis=1) == 2).all()
    assert all(np.array_equal(first, other) for other in others)


def test_a_tensor_keeps_its_largest_weights_exactly(command):
    weights = np.float32([[0.1, -4.1, 0.3], [3.3, 0.2, -5.7]])
    safetensors.numpy.save_file({"up": weights, "down": weights.T.copy()}, "model.safetensors")
    command(prune.main, "matrix=model.safetensors:up", "output=up.npz")
    assert np.array_equal(gsparse.read("up.npz").toarray(), weights * (abs(weights) > 1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["shape=4x4"], "output is not set"),
        (["output=w.npz"], "either"),
        (["output=w.npz", "shape=4x4", "matrix=a.mtx"], "either"),
        (["output=w.txt", "shape=4x4"], ".safetensors"),
        (["output=nowhere/w.npz", "shape=4x4"], "no folder"),
        (["output=w.npz", "shape=4"], "ROWSxCOLS"),
        (["output=w.npz", "shape=4x4", "sparsity=70"], "sparsity"),
        (["output=w.npz", "shape=4x4", "pattern=stripes"], "stripes"),
        (["output=a.mtx", "matrix=a.mtx"], "would replace"),
    ],
)
def test_a_mistake_in_pruning_writes_nothing(command, arguments, cause):
    status, _, err = command(prune.main, *arguments)
    assert (status, len(err.splitlines())) == (1, 1)
    assert cause in err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.mtx": MATRIX.format(3)}
