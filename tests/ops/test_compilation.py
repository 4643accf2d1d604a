"""Every strategy's kernel is CUDA that nvcc accepts, whether or not there is a GPU to run it."""

from dataclasses import replace

import pytest

from gsparse.core.precision import PRECISIONS
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.runtime.emulator import LIKE_H100
from gsparse.runtime.nvcc import compile_cubin, supported_archs
from tests.matrix_cases import with_split_rows
from tests.planning import shortlist, source_of_plan
from tests.products import STRATEGIES, WIDTHS, suited


@pytest.mark.parametrize(
    ("strategy", "precision", "arch"),
    [*((strategy, "fp16", 90) for strategy in STRATEGIES), ("block_bitmap", "bf16", 75), ("warp_segment", "fp64", 120)],
)
def test_nvcc_compiles_it(strategy, precision, arch):
    if arch not in supported_archs():
        pytest.skip(f"this nvcc does not compile for sm_{arch}")
    matrix = to_csr(suited(with_split_rows(), strategy), PRECISIONS[precision])
    problem, hardware = Problem(WIDTHS[precision]), replace(LIKE_H100, arch=arch)
    plan = shortlist(matrix, problem, hardware, strategy)[0]
    assert compile_cubin(source_of_plan(plan, matrix, problem, hardware), arch).path.read_bytes().startswith(b"\x7fELF")
