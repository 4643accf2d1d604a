"""Times the work around a kernel: the host's share of a call, the encoding of weights and the reading of a file.

Only a call whose result is correct is timed.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

import gsparse
from gsparse.core.files import scratch_folder
from gsparse.core.precision import FP16
from gsparse.core.xp import to_host
from gsparse.evaluation.studies.running import VERIFIED, WRONG, Row, Run
from gsparse.evaluation.studies.schema import CPU, OverheadStudy
from gsparse.matrices.generators import stencil27
from gsparse.matrices.pruning import pruned_weights
from gsparse.ops.spmm.tiles.encoding import encode
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.timing import time_wall_us, timing_lock

CheckedCall = tuple[Callable[[], object], bool]  # The flag says whether the call's result is correct.
Benchmark = Callable[[Device], CheckedCall]

HOST_CALLS = 100  # These are too few to fill the driver's queue, so the host never waits for room in it.
SPMV_SIDE, SPGEMM_SIDE = 20, 6  # The stencils are so small that the GPU keeps up with the host.
WEIGHTS_SHAPE = (28672, 7168)  # This is the largest layer of OPT-30B.
PRUNINGS = {
    "tile_bitmap": ("random", 0.5),
    "tile_delta": ("random", 0.9),
    "tile_2_4": ("2:4", 0.5),
    "tile_block": ("block_4x4", 0.7),
}


def measure(study: OverheadStudy, run: Run) -> Iterator[Row]:
    if run.device != CPU:
        gpu = open_device(run.device)
        for (name, case), benchmark in list_benchmarks().items():
            if not run.has(name, case):
                yield {"benchmark": name, "case": case} | _time_benchmark(name, benchmark, gpu, study.repeats)
    if not run.has("read", case := f"Matrix Market, {study.entries} entries"):
        yield {"benchmark": "read", "case": case} | _time_reading(study.entries)


def list_benchmarks() -> dict[tuple[str, str], Benchmark]:
    """Return the benchmarks that need a GPU, by the cells of their rows' key."""
    shape = "x".join(map(str, WEIGHTS_SHAPE))
    return {
        ("operator", "op(B), CuPy"): partial(_prepare_operator, into_out=False),
        ("operator", "op(B, out=C), CuPy"): _prepare_operator,
        ("operator", "op(B, out=C), CuPy, with a split row"): partial(_prepare_operator, long_row=True),
        ("operator", "op(B, out=C), torch"): partial(_prepare_operator, in_torch=True),
        ("sparse_linear", "8 tokens, fp16"): _prepare_layer,
        ("spgemm", "CuPy"): _prepare_spgemm,
        ("prepared_spgemm", "CuPy"): partial(_prepare_spgemm, prepared=True),
        **{("encode", f"{name}, {shape}"): partial(_prepare_encoding, format=name) for name in PRUNINGS},
    }


def time_host_us(call: Callable[[], object], gpu: Device) -> float:
    """Return the mean microseconds that the host spends in a call, starting from an idle GPU."""
    gpu.synchronize()
    began = time.perf_counter()
    for _ in range(HOST_CALLS):
        call()
    return 1e6 * (time.perf_counter() - began) / HOST_CALLS


def _time_benchmark(name: str, benchmark: Benchmark, gpu: Device, repeats: int) -> Row:
    with gpu.active():
        try:
            call, is_correct = benchmark(gpu)
        except ModuleNotFoundError as error:
            return {"time_us": None, "status": f"{error.name} is not installed"}
        if not is_correct:
            return {"time_us": None, "status": WRONG}
        if name == "encode":  # Its time includes the GPU's work.
            time_us = time_wall_us(gpu, lambda: call)
        else:
            with timing_lock(gpu):
                time_us = statistics.median(time_host_us(call, gpu) for _ in range(repeats))
    return {"time_us": f"{time_us:.1f}", "status": VERIFIED}


def _prepare_operator(
    device: Device, into_out: bool = True, long_row: bool = False, in_torch: bool = False
) -> CheckedCall:
    matrix = stencil27(SPMV_SIDE).tolil()
    if long_row:  # A row that is split among blocks needs scratch memory.
        matrix[0, :] = 1
    op = gsparse.compile(matrix.tocsr(), precision="fp64", device=_name(device), effort="none")
    host_b = np.random.default_rng(0).standard_normal(matrix.shape[1])
    move = partial(import_module("torch").tensor, device=_torch_name(device)) if in_torch else device.xp.array
    b, c = move(host_b), move(np.full_like(host_b, np.nan))
    call = partial(op, b, out=c) if into_out else partial(op, b)
    return call, np.allclose(call().tolist(), matrix @ host_b)


def _prepare_layer(device: Device) -> CheckedCall:
    import torch

    from gsparse.torch import SparseLinear

    torch.manual_seed(0)
    drawn = torch.randn(320, 256) * (torch.rand(320, 256) < 0.5), torch.randn(320), torch.randn(8, 256)
    weight, bias, x = (tensor.to(_torch_name(device), torch.float16) for tensor in drawn)
    call = partial(SparseLinear(weight, bias).requires_grad_(False), x)
    expected = torch.nn.functional.linear(x.float(), weight.float(), bias.float())
    return call, bool((call() - expected).norm() < 0.01 * expected.norm())


def _prepare_spgemm(device: Device, prepared: bool = False) -> CheckedCall:
    """Return a product of two sparse matrices. Unless it is prepared, the host waits for the count of its entries."""
    matrix = stencil27(SPGEMM_SIDE).astype(np.float32)
    a = import_module("scipy.sparse" if device.emulated else "cupyx.scipy.sparse").csr_matrix(matrix)
    call: Callable[[], Any] = partial(gsparse.spgemm, a, a, device=_name(device))
    if prepared:
        call = partial(gsparse.prepare_spgemm(a, a, device=_name(device)), a.data, a.data)
    return call, np.allclose(to_host(call().toarray()), (matrix @ matrix).toarray())


def _prepare_encoding(device: Device, format: str) -> CheckedCall:
    matrix = pruned_weights(*WEIGHTS_SHAPE, *PRUNINGS[format], FP16, xp=device.xp)
    call = partial(encode, matrix, format)
    decoded = call().decode()
    pairs = (decoded.indptr, matrix.indptr), (decoded.indices, matrix.indices), (decoded.values, matrix.values)
    return call, all(device.xp.array_equal(*pair) for pair in pairs)


def _time_reading(entries: int) -> Row:
    """Time one read of a square matrix with ten random entries to a row, on average."""
    rng, side = np.random.default_rng(0), entries // 10
    places = np.divmod(rng.choice(side * side, entries, replace=False), side)
    matrix = scipy.sparse.coo_array((rng.standard_normal(entries), places), shape=(side, side))
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        scipy.io.mmwrite(folder / "matrix.mtx", matrix, symmetry="general")
        began = time.perf_counter()
        found = gsparse.read(folder / "matrix.mtx")
        time_us = 1e6 * (time.perf_counter() - began)
    if (found != matrix).nnz:
        return {"time_us": None, "status": WRONG}
    return {"time_us": f"{time_us:.1f}", "status": VERIFIED}


def _name(device: Device) -> str:
    return "emulator" if device.emulated else f"cuda:{device.index}"


def _torch_name(device: Device) -> str:
    return CPU if device.emulated else _name(device)
