"""How a user asks for sparse activations, and how the search times them."""

import json

import numpy as np
import pytest
import safetensors.numpy
from scipy.sparse import csr_array

import gsparse
from gsparse.core.precision import BF16, FP16
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm import workload as workloads
from gsparse.ops.spmm.activations import launch
from gsparse.ops.spmm.activations.launch import PANELS, Schedule, ranked
from gsparse.ops.spmm.activations.plan import ActivationsPlan
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.program import Operands
from gsparse.ops.spmm.verification import random_check
from gsparse.runtime.device import Hardware, View, address_of
from gsparse.runtime.devices import open_device
from gsparse.runtime.emulator import LIKE_H100, Emulator
from gsparse.runtime.nvcc import compile_cubin, supported_archs
from gsparse.tuning.planner import Options
from gsparse.tuning.search import tune
from tests.matrix_cases import integers, scattered
from tests.ops.spmm.activations.test_selection import activations, thresholded
from tests.planning import bench_for, shortlist
from tests.products import assert_rounds_from, on_device

A, B = scattered(70, 200, 0.9), activations((200, 4), 0.3)


def compiled(strategy, device="emulator", precision="fp16"):
    return gsparse.compile(A, columns=4, precision=precision, strategy=strategy, device=device, effort="none")


def rewrite_metadata(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata | changes)
    return metadata


def test_the_name_is_exact_and_a_written_plan_has_a_threshold(device_name):
    assert_rounds_from(compiled("activations", device_name) @ B, A @ B)
    op = compiled({"activations": {"threshold": 1}}, device_name)
    assert op.plan.name == "activations"
    assert "threshold 1" in str(op.plan)
    assert_rounds_from(op @ B, A @ thresholded(B, 1))
    op.update_values(-A.data)
    assert_rounds_from(op @ B, -A @ thresholded(B, 1))
    assert_rounds_from(op.T @ B[:70], -A.T @ B[:70])


def test_auto_never_picks_it():
    problem = Problem(1, activation_sparsity=0.9)
    assert "activations" not in {plan.name for plan in shortlist(to_csr(A, FP16), problem, LIKE_H100)}


@pytest.mark.parametrize("threshold", [-1, np.nan, np.inf, np.float32("inf"), 10**400, True, "0.1", [1]])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(gsparse.Error, match="threshold in activations must be a finite number"):
        compiled({"activations": {"threshold": threshold}})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_threshold_may_be_a_quantile_that_numpy_gave(kind):
    assert "threshold 0.25" in str(compiled({"activations": {"threshold": kind(0.25)}}).plan)


def test_other_mistakes_are_named():
    with pytest.raises(gsparse.Error, match=r"null counts as absent; for its defaults, write activations: \{\}"):
        compiled({"activations": None})
    with pytest.raises(gsparse.Error, match="warp cannot stand beside it"):
        compiled({"activations": {}, "warp": "rows(1)"})
    with pytest.raises(gsparse.Error, match="fp16 or bf16, not fp32"):
        compiled({"activations": {"threshold": 1}}, precision="fp32")
    with pytest.raises(gsparse.Error, match="zeros included"):
        gsparse.compile(csr_array((50_000, 50_000)), precision="fp16", strategy="activations", device="emulator")


def test_the_threshold_survives_saving_even_if_the_hint_does_not(tmp_path):
    path, op = tmp_path / "op.safetensors", compiled({"activations": {"threshold": 1.1}})
    op.save(path)
    assert gsparse.load(path, device="emulator").plan == op.plan
    metadata = rewrite_metadata(path)
    assert metadata["threshold"] == "1.1"
    unsuitable = json.loads(metadata["plan"])
    unsuitable["fields"]["schedule"]["rows"] = 7
    for hint in ("damaged", json.dumps(unsuitable)):
        rewrite_metadata(path, plan=hint)
        assert_rounds_from(gsparse.load(path, device="emulator") @ B, A @ thresholded(B, 1.1))
    for threshold in ("-1", "nan", "high"):
        rewrite_metadata(path, threshold=threshold)
        with pytest.raises(gsparse.Error, match=r"threshold|damaged"):
            gsparse.load(path, device="emulator")


def test_a_search_sees_the_stated_sparsity_and_cold_copies_count_only_what_is_read(monkeypatch):
    b = random_check(to_csr(A, FP16), 2, seed=4, activation_sparsity=0.9).b
    assert (b != 0).sum(axis=0).tolist() == [20, 20]
    assert 30 < b.any(axis=1).sum() <= 40
    monkeypatch.setattr(workloads, "COLD_BYTES", 10**6)
    bench = bench_for(to_csr(A, FP16), Problem(2, cold=True, activation_sparsity=0.9), Emulator())
    product = bench.workload.prepare(tune(bench, Options({"activations": {"threshold": 1}})).best.plan)
    read = product.nbytes * b.any(axis=1).mean()
    assert 10**6 <= read * (1 + len(bench.workload.copies(product))) < 10**6 + read


@pytest.mark.gpu
def test_a_tuned_operator_selects_anew_at_each_replay_of_a_graph():
    import cupy

    matrix, device = scattered(512, 2048, 1.0), open_device("cuda")
    op = gsparse.compile(matrix, precision="fp16", strategy={"activations": {"threshold": 1}}, device="cuda")
    x, stream = cupy.zeros(2048, np.float16), cupy.cuda.Stream(non_blocking=True)
    y = op @ x
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        stream.begin_capture()
        op(x, out=y)
        graph = stream.end_capture()
        for seed, zeros in enumerate((0.9, 0.2, 1)):
            values = activations(2048, zeros, seed)
            x[...] = on_device(device, values)
            graph.launch(stream)
            assert_rounds_from(y, matrix @ thresholded(values, 1))


@pytest.mark.parametrize(("order", "columns"), [("F", 33), ("C", 40), ("C", 33)])
@pytest.mark.parametrize(("threshold", "biased"), [(1.0, True), (0.0, False)])
def test_what_cublas_is_given_for_a_wide_product(order, columns, threshold, biased, monkeypatch):
    """The emulator runs the kernel that prepares the operands, and NumPy stands in for cuBLAS."""
    b, c = (np.array(integers((rows, columns), rows), np.float16, order=order) for rows in (200, 70))
    bias, matrix = integers(70).astype(np.float16), to_csr(A, FP16)
    expected = 2 * (A @ thresholded(b, threshold)) + biased * bias[:, None] + 3 * c
    encoding = ActivationsPlan().encoder(matrix)(matrix.values)
    program = launch.wide_program(threshold, encoding, View.of(b), View.of(c), Emulator().hardware)
    scratch = np.full(program.scratch_with_beta.nbytes, 0xFF, np.uint8)

    def array_at(view):
        memory = next(each for each in (encoding.data, b, c, scratch) if address_of(each) == view.pointer)
        return np.ndarray(view[1:3], np.float16, memory.ravel("K"), strides=[2 * stride for stride in view[3:]])

    def gemm(left, right, out, name, stream, workspace, size, alpha, beta):
        assert (
            address_of(scratch) + (b.nbytes if threshold else 0) <= workspace == address_of(scratch[-size - c.nbytes :])
        )
        c[...] = alpha * (array_at(left).astype(float) @ array_at(right)) + beta * array_at(out)

    monkeypatch.setattr(launch.cublas, "gemm", gemm)
    for step in program.load(Emulator()).steps[:-1]:
        step(Operands(*map(address_of, (b, c)), biased * address_of(bias), address_of(scratch), 0, 2, 3), 0)
    assert_rounds_from(c, expected)


def test_every_width_has_a_schedule_even_on_a_small_gpu():
    small = Hardware("small", 86, 20, 99 * 1024)
    for shape in [(0, 0), (1, 2**24), (2**24, 1), (4096, 4096)]:
        for columns in PANELS:
            assert ranked(shape, columns, small)[0].unsupported(shape[1], small) is None


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_nvcc_compiles_them_without_spills(arch):
    if arch not in supported_archs():
        pytest.skip(f"this nvcc does not compile for sm_{arch}")
    b = Problem(16).view(4096)
    for source in (
        launch.source(Schedule(16, 128), BF16, b),
        launch.wide_source(BF16, b),
        launch.recomputing_source(BF16),
    ):
        assert compile_cubin(source, arch).spill_bytes == 0
