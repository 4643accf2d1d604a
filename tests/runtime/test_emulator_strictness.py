"""Mistakes that a GPU often forgives, or punishes with a hang, must fail on the emulator."""

import re

import numpy as np
import pytest

from gsparse.core.errors import DeviceError
from gsparse.runtime.emulator import Emulator
from tests.runtime.small_kernel import SmallKernel

X = np.arange(256, dtype=np.float32)


def run(body, seed=0):
    kernel = SmallKernel("const float* x; float* out", body)
    return kernel.run(Emulator(seed), X, np.zeros(64, np.float32), threads=64, shared_bytes=2000)


SLOT = "shared_at<float>(shared + 4 * t)"
BARRIER = "const u32 full = shared + 1024; if (t == 0) mbarrier_init(full, 1); sync_threads();"
BULK_COPY = "if (t == 0) mbarrier_arrive_expect_tx(full, 256), cp_async_bulk(shared, p.x, 256, full);"

# Each kernel copies x to out. The part in «» is what a careless author leaves out.
RACES = {
    "block barrier": f"shared_at<float>(shared + 4 * (t ^ 32)) = p.x[t ^ 32]; «sync_threads();» p.out[t] = {SLOT};",
    "warp barrier": f"shared_at<float>(shared + 4 * (t ^ 1)) = p.x[t ^ 1]; «sync_warp();» p.out[t] = {SLOT};",
    "barrier before reuse": f"""{SLOT} = p.x[t]; sync_threads();
        for (int i = 0; i < 50; i++) sync_warp();
        p.out[t] = {SLOT}; «sync_threads();» shared_at<float>(shared + 4 * (t ^ 32)) = -1;""",
    "wait for a copy": """cp_async(shared + 16 * t, p.x + t / 4 * 4); cp_async_commit_group();
        «cp_async_wait_group<0>();» p.out[t] = shared_at<float>(shared + 16 * t + t % 4 * 4);""",
    "commit": """cp_async(shared + 16 * t, p.x + t / 4 * 4); «cp_async_commit_group();» cp_async_wait_group<0>();
        p.out[t] = shared_at<float>(shared + 16 * t + t % 4 * 4);""",
    "one more group": """cp_async(shared + 16 * t, p.x + t / 4 * 4); cp_async_commit_group(); «cp_async_commit_group();»
        cp_async_wait_group<1>(); p.out[t] = shared_at<float>(shared + 16 * t + t % 4 * 4);""",
    "barrier before a copy overwrites": f"""{SLOT} = p.x[t]; sync_threads(); p.out[t] = {SLOT}; «sync_threads();»
        if (t < 16) cp_async(shared + 16 * t, p.x + 4 * t);""",
    "wait for a bulk copy": f"""{BARRIER} {BULK_COPY} sync_threads(); «mbarrier_wait(full, 0);»
        p.out[t] = {SLOT}; sync_threads(); mbarrier_wait(full, 0);""",
}


@pytest.mark.parametrize("race", RACES)
def test_leaving_out_a_synchronisation_spoils_the_result(race):
    careful, careless = re.sub("[«»]", "", RACES[race]), re.sub("«.*»", "", RACES[race])
    for seed in range(4):
        assert np.array_equal(run(careful, seed), X[:64])
        assert not np.array_equal(run(careless, seed), X[:64])


def test_every_block_finds_nan_of_every_format_in_shared_memory():
    kernel = SmallKernel(
        "Vector<double, 4>* out",
        """p.out[blockIdx.x] = {widen(shared_at<f16>(shared)), widen(shared_at<bf16>(shared)),
                                shared_at<float>(shared), shared_at<double>(shared)};
        shared_at<double>(shared) = 0;""",
    )
    assert np.isnan(kernel.run(Emulator(), np.zeros((3, 4)), grid=(3, 1, 1), threads=1, shared_bytes=8)).all()


def test_a_lane_that_has_returned_offers_nan():
    assert np.isnan(run("if (lane == 3) return; p.out[t] = shfl(1.f, 3);")[:3]).all()


FAULTS = {
    "if (warp) sync_threads(); else bar_sync(1, 64);": "deadlock.* 32 at bar_sync on line 6, 32 at sync_threads",
    f"{BARRIER} mbarrier_wait(full, 0);": "deadlock.* 64 at mbarrier_wait",
    f"{BARRIER} {BULK_COPY.replace('full, 256', 'full, 272')} mbarrier_wait(full, 0);": "deadlock",
    "if (lane < 5) sync_warp(); else sync_threads();": "warp is split between sync_",
    "if (lane < 5) shfl(t, 0);\nshfl(t, 1);": "split between shfl on line [67] and shfl on line [67]",
    "if (warp) sync_threads(); else sync_threads_or(true);": "does not match",
    "bar_sync(0, 64);": "a barrier from 1 to 15",
    "bar_sync(1, 48);": "whole warps",
    "shared_at<float>(shared + 2000) = 0;": "line 6: 4 bytes at offset 2000 lie outside the block's 2000 bytes",
    "shared_at<float>(0) = 0;": "lie outside",
    "shared_at<float4>(shared + 8) = {};": "offset 8 is misaligned for 16 bytes",
    "shared_memory()[2000] = 0;": "write outside the block's 2000 bytes",
    "shared_memory()[-1] = 0;": "write outside",
    "p.out[t] = shared_memory()[4000];": "access outside the block's 2000 bytes",
    "p.out[t] = ldg(shared_memory());": "global load from shared memory",
    "p.out[t] = ldcs(reinterpret_cast<const float2*>(p.x + 1)).x;": "line 6: misaligned global load",
    "*reinterpret_cast<float4*>(p.out + 2) = {};": "kernel.cu:6: misaligned access",
    "p.out[t] = *reinterpret_cast<float*>(u64(t) * 4 + 64);": "illegal access to address",
    "volatile u8 huge[270000]; huge[0] = 0;": "illegal access",
    "cp_async(shared + 2000, p.x);": "lie outside",
    "cp_async(shared, p.x + 1);": "source of a copy is misaligned",
    f"{BARRIER} cp_async_bulk(shared, p.x, 24, full);": "multiple of 16",
    f"{BARRIER} cp_async_bulk(shared + 1984, p.x, 32, full);": "lie outside",
    f"{BARRIER} {BULK_COPY}": "bulk copy that no thread had waited for",
    f"{BARRIER} mbarrier_arrive_expect_tx(full, 16);": "more than the barrier's 1 arrivals",
    f"{BARRIER} mbarrier_wait(full, 2);": "parity is 0 or 1",
    "mbarrier_arrive(shared);": "not initialised",
    "u32 m[4]; ldmatrix_x4(m, shared + 8);": "misaligned",
    "u32 m[4]; ldmatrix_x4(m, shared + 80 * lane);": "lie outside",
    "float c[4] = {}; if (lane) mma(f16{}, c, {0, 0, 0, 0}, 0, 0);": "mma needs a whole warp, but lane 0",
    "float c[4] = {}; u32 a[4] = {}; mma_sp<0>(f16{}, c, a, a, 0x44414444);": "rising columns",
    "float c[4] = {}; u32 a[4] = {}; mma_sp<1>(f16{}, c, a, a, lane % 4 < 2 ? 0x44444444 : 0);": "rising columns",
}


@pytest.mark.parametrize(("body", "cause"), FAULTS.items(), ids=FAULTS.values())
def test_a_fault_is_named_in_one_line_and_the_next_launch_works(body, cause):
    with pytest.raises(DeviceError, match=cause) as caught:
        run(body)
    assert "\n" not in str(caught.value)
    assert np.array_equal(run("sync_threads(); p.out[t] = shfl(p.x[t], lane);"), X[:64])
