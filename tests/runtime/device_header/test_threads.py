"""The wrappers for shuffles, votes and barriers."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.runtime.device_header.cases import words, zeros
from tests.runtime.small_kernel import SmallKernel

POSITION = SmallKernel(
    "uint4* out",
    """const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    uint4& out = p.out[block * blockDim.x + t];
    out = make_uint4(out.x + blockIdx.z, out.y + blockIdx.y, out.z + blockIdx.x, out.w + t);""",
)


def test_every_thread_of_every_block_runs_once(device):
    out = POSITION.run(device, zeros(2, 3, 4, 45, 4), grid=(4, 3, 2), threads=45)
    assert_array_equal(out, np.stack(np.indices((2, 3, 4, 45)), axis=-1))


SHUFFLES = SmallKernel(
    "const double* x; Vector<double, 4>* out",
    """const double x = p.x[t];
    p.out[t] = {shfl(x, 7 * t + 3), shfl_up(float(x), 5), double(shfl_xor(int(x), 9)), 0};
    p.out[t][3] = ballot(int(x) % 2);""",
)


def test_shuffles_and_ballot_stay_within_their_warp(device):
    x, lane = words(3, 32) % 1000 + 0.25, np.arange(32)
    picked, up, crossed, votes = SHUFFLES.run(device, x, np.zeros((3, 32, 4)), threads=96).transpose(2, 0, 1)
    assert_array_equal(picked, x[:, (7 * lane + 3) % 32])
    assert_array_equal(up, x[:, np.where(lane < 5, lane, lane - 5)])
    assert_array_equal(crossed, x[:, lane ^ 9].astype(int))
    assert_array_equal(votes, (x.astype(int) % 2 << lane).sum(1, keepdims=True).repeat(32, 1))


SCAN = SmallKernel(
    "u32* x", "for (int distance = 1; distance < 32; distance *= 2) p.x[t] = shfl_up_add(p.x[t], distance);"
)


def test_adding_from_below_sums_each_lane_with_all_before_it(device):
    x = words(3, 32)
    assert_array_equal(SCAN.run(device, x, threads=96), x.cumsum(axis=1, dtype=np.uint32))


EARLY_RETURN = SmallKernel(
    "uint4* out",
    """if (t >= 40) return;
    const u32 present = ballot(true);
    sync_threads();
    const bool some = sync_threads_or(t == 39), none = sync_threads_or(t == 40);
    p.out[t] = make_uint4(present, shfl_xor(t, 1), some, none);""",
)


def test_threads_that_have_returned_are_not_waited_for(device):
    out = EARLY_RETURN.run(device, zeros(40, 4), threads=128)
    assert_array_equal(out, [[2**32 - 1 if t < 32 else 255, t ^ 1, 1, 0] for t in range(40)])


BARRIERS = SmallKernel(
    "u32* x",
    """u32* slots = reinterpret_cast<u32*>(shared_memory());
    const auto swap_with = [&](u32 partner, auto sync) {
      slots[t] = p.x[t];
      sync();
      *keep_in_register(p.x + t) = shared_at<u32>(keep_in_register(shared + 4 * partner));
      sync();
    };
    swap_with(t ^ 5, [] { sync_warp(); });
    for (u32 round = 0; round < 1 + 2 * (t / 64); round++) swap_with(t ^ 32, [&] { bar_sync(1 + t / 64, 64); });
    sync_threads();
    swap_with(t ^ 192, [] { sync_threads(); });""",
)


def test_barriers_order_exchanges_through_shared_memory(device):
    x = words(256)
    assert_array_equal(BARRIERS.run(device, x, threads=256, shared_bytes=1024), x[np.arange(256) ^ 5 ^ 32 ^ 192])


WARP_OR = SmallKernel("u32* x", "p.x[t] = redux_or(p.x[t]);")


def test_or_of_warp_joins_each_warps_own_words(device):
    x = np.uint32(1) << words(2, 32) % 32
    assert_array_equal(WARP_OR.run(device, x, threads=64), np.bitwise_or.reduce(x, axis=1, keepdims=True).repeat(32, 1))


ELECTION = SmallKernel("u32* out", "p.out[t] = elect_one();", arch=90)


def test_each_warp_elects_one_lane(device):
    assert_array_equal(ELECTION.run(device, zeros(3, 32), threads=96).sum(axis=1), [1, 1, 1])
