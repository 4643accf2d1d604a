"""python -m gsparse.evaluation.solving: CuPy's conjugate gradients with its own matrix, and with an Operator."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

import gsparse
from gsparse.core.errors import DeviceError
from gsparse.evaluation.exits import plain_messages
from gsparse.evaluation.store.ledger import record
from gsparse.matrices.generators import stencil27
from gsparse.runtime.device import Device
from gsparse.runtime.devices import open_device
from gsparse.runtime.timing import timing_lock

KEY = ("side", "contender")
SIDES = (20, 50, 100)
TOLERANCE, REPEATS = 1e-8, 9
HOST_CALLS = 100  # too few to fill the driver's queue, so the host never waits for the GPU


def rows(sides: Sequence[int], device: str) -> Iterator[dict[str, Any]]:
    gpu = open_device(device)
    if gpu.emulated:
        raise DeviceError("a solver can be timed only on a GPU")
    for side in sides:
        with gpu.active():
            measured = _contest(stencil27(side), gpu)
        for contender, facts in measured.items():
            yield {"side": side, "contender": contender} | facts | {"gpu": gpu.hardware.name}


def _contest(matrix: csr_array, gpu: Device) -> dict[str, dict[str, Any]]:
    sparse, linalg = map(importlib.import_module, ("cupyx.scipy.sparse", "cupyx.scipy.sparse.linalg"))
    operators = {
        "cupy": sparse.csr_matrix(matrix),
        "gsparse": gsparse.compile(matrix, precision="fp64", device=f"cuda:{gpu.index}"),
    }
    host_b = np.random.default_rng(0).standard_normal(matrix.shape[0])
    b = gpu.xp.asarray(host_b)

    def seconds(work: Callable[[], object], wait: bool = True) -> float:
        gpu.xp.cuda.runtime.deviceSynchronize()
        began = time.perf_counter()
        work()
        if wait:
            gpu.xp.cuda.runtime.deviceSynchronize()
        return time.perf_counter() - began

    def checked(operator: Any) -> dict[str, Any]:
        steps: list[None] = []
        x, _ = linalg.cg(operator, b, rtol=TOLERANCE, callback=lambda x: steps.append(None))
        residual = np.linalg.norm(host_b - matrix @ x.get()) / np.linalg.norm(host_b)
        status = "verified" if residual <= 2 * TOLERANCE else "wrong"  # the solver's own residual drifts a little
        return {"nnz": matrix.nnz, "iterations": len(steps), "residual": f"{residual:.1e}", "status": status}

    def timed(operator: Any) -> tuple[float, float]:
        def multiply() -> None:
            for _ in range(HOST_CALLS):
                operator @ b

        return seconds(lambda: linalg.cg(operator, b, rtol=TOLERANCE)), seconds(multiply, wait=False) / HOST_CALLS

    facts = {name: checked(operator) for name, operator in operators.items()}
    with timing_lock(gpu):  # the sides take turns, so that a drifting clock favours neither
        turns = [[timed(operator) for operator in operators.values()] for _ in range(REPEATS)]
    for each, times in zip(facts.values(), zip(*turns, strict=True), strict=True):
        solve, call = map(statistics.median, zip(*times, strict=True))
        each.update(solve_ms="", host_us="")
        if each["status"] == "verified":
            each.update(solve_ms=f"{1e3 * solve:.2f}", host_us=f"{1e6 * call:.1f}")
    return facts


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m gsparse.evaluation.solving", description="Times conjugate gradients.")
    parser.add_argument("--results", type=Path, default=Path("results/local"), help="the folder for solver.csv")
    parser.add_argument("--sides", nargs="+", type=int, default=SIDES, help="of the cubic grids")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args(arguments)
    with plain_messages():
        record(given.results / "solver.csv", KEY, rows(given.sides, given.device))


if __name__ == "__main__":
    main()
