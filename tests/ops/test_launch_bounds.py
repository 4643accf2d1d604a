"""ptxas keeps each kernel's budget of registers on every GPU. It warns when it ignores a launch bound."""

import re

import pytest

from gsparse.ops.spmm.program import render
from gsparse.runtime.nvcc import compile_cubin, supported_archs
from tests.ops.samples import families_for, sources_of

BLOCK_SIZES = (32, 64, 65, 128, 256, 768, 1024)
WANTED = re.compile(r"resident_blocks\([\w *]+, (\d+)\)")


def ignored_bounds(source, arch):
    """Returns the names of the kernels whose bounds ptxas ignores."""
    if arch not in supported_archs():
        pytest.skip(f"this nvcc does not compile for sm_{arch}")
    log = compile_cubin(source, arch).path.with_name("log.txt").read_text()
    return set(re.findall(r"for entry (\w+) is out of range", log))


@pytest.mark.parametrize("arch", [75, 80, 86, 87, 89, 90, 100, 110, 120])
def test_the_bound_is_the_largest_that_ptxas_accepts(arch):
    kernels = [
        f'extern "C" __global__ void __launch_bounds__({threads}, resident_blocks({threads}, 99) + {more}) '
        f"{name}{threads}() {{}}"
        for threads in BLOCK_SIZES
        for name, more in (("fitting", 0), ("excessive", 1))
    ]
    others = ['extern "C" __global__ void entry() {}', "static_assert(resident_blocks(128, 3) == 3);"]
    source = "\n".join([render("launch_bounds.cuh"), *kernels, *others])
    assert ignored_bounds(source, arch) == {f"excessive{threads}" for threads in BLOCK_SIZES}


@pytest.mark.parametrize(("family", "arch"), [("boxes", 75), ("spgemm", 86), ("split", 89)])
def test_a_kernel_that_wants_many_blocks_keeps_its_bound(family, arch):
    source = max(sources_of(family, arch), key=lambda each: int(WANTED.search(each)[1]) if WANTED.search(each) else 0)
    unlimited = WANTED.sub(r"\1", source)
    assert ignored_bounds(unlimited, arch) == {"entry"}
    assert ignored_bounds(source, arch) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "arch"), families_for(75, 86, 120))
def test_no_kernel_loses_its_bound_on_the_smaller_multiprocessors(family, arch):
    for source in sources_of(family, arch):
        assert ignored_bounds(source, arch) == set()
