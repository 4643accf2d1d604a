"""Plans fit their GPUs, and nvcc accepts their kernels."""

from dataclasses import replace
from itertools import product

import pytest

from gsparse.core.precision import FP32, FP64
from gsparse.ops.spgemm.launch import Kernels
from gsparse.ops.spgemm.phases import INT32, INT64
from gsparse.ops.spgemm.plan import Sizes, default_plan, general_plan
from gsparse.runtime.emulator import LIKE_H100, Emulator
from gsparse.runtime.nvcc import compile_cubin, supported_archs

SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99}


def hardware_of(arch):
    return replace(LIKE_H100, arch=arch, shared_bytes=1024 * SHARED_KIB[arch])


def kernels_for(arch, precision, index):
    if arch not in supported_archs():
        pytest.skip(f"this nvcc does not compile for sm_{arch}")
    hardware = hardware_of(arch)
    return Kernels(Emulator(hardware=hardware), general_plan(hardware, precision), precision, index)


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("precision", [FP32, FP64], ids=str)
def test_plans_that_are_chosen_by_size_fit(arch, precision):
    hardware = hardware_of(arch)
    for rows, width, entries in product((1, 40, 10**6), (1, 500, 5000, 2**15, 10**7), (0, 10**3, 10**5, 10**7)):
        plan = default_plan(sizes := Sizes(rows, 10**4, width, entries, entries), precision, hardware)
        assert plan.fits(precision, hardware)
        assert not plan.unsupported(sizes, precision)


def test_nvcc_compiles_a_hash_table_and_its_sort():
    assert compile_cubin(kernels_for(90, FP32, INT32).filling[1].source, 90).spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_nvcc_compiles_every_kernel_of_the_general_plan(arch):
    """A few spilled words cost less than the warps that more registers would."""
    kernels = kernels_for(arch, *((FP32, INT32) if arch in (80, 90, 120) else (FP64, INT64)))
    for kernel in (kernels.survey, kernels.regroup, *kernels.counting, *kernels.filling):
        assert compile_cubin(kernel.source, arch).spill_bytes <= 64
