"""The wrappers for loads, stores and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gsparse.core.errors import DeviceError
from gsparse.runtime.emulator import Emulator
from tests.runtime.device_header.cases import words, zeros
from tests.runtime.small_kernel import SmallKernel

SCATTER = SmallKernel(
    "u32* x",
    """st_shared(shared + 2 * (t ^ 5), p.x[t]);
    sync_warp();
    p.x[t] = shared_at<u16>(shared + 2 * t);""",
)


def test_store_shared_writes_the_low_two_bytes_and_no_others(device):
    x = words(32)
    assert_array_equal(SCATTER.run(device, x, shared_bytes=64), x[np.arange(32) ^ 5] & 0xFFFF)


STORE_IF = SmallKernel(
    "u32* x",
    """shared_at<u32>(shared + 4 * t) = 7;
    st_shared_if(t % 2, shared + 4 * t, p.x[t]);
    p.x[t] = shared_at<u32>(shared + 4 * t);""",
)


def test_a_store_that_is_not_wanted_changes_nothing(device):
    x = words(32)
    assert_array_equal(STORE_IF.run(device, x, shared_bytes=128), np.where(np.arange(32) % 2, x, 7))


LOAD_IF = SmallKernel(
    "u32* x",
    """u32 kept = 7;
    ldg_if(t % 2, kept, t % 2 ? p.x + 32 + t : nullptr);
    p.x[t] = kept;""",
)


def test_a_load_that_is_not_wanted_touches_nothing(device):
    x = words(64)
    assert_array_equal(LOAD_IF.run(device, x)[:32], np.where(np.arange(32) % 2, x[32:], 7))


SHARED_ATOMICS = SmallKernel(
    "u32* out",
    """u32* words = reinterpret_cast<u32*>(shared_memory());
    if (t < 3) words[t] = 0;
    sync_threads();
    p.out[t] = atomicAdd(words, 2u);
    p.out[64 + t] = atomicCAS(words + 1, 0, t + 1);
    atomicOr(words + 2, 1u << t % 8 * 2);
    sync_threads();
    p.out[128 + t] = words[t % 3];""",
)


def test_atomics_on_shared_memory_take_turns(device):
    added, swapped, after = SHARED_ATOMICS.run(device, zeros(3, 64), threads=64, shared_bytes=12)
    winner = swapped.argmin()
    assert_array_equal(np.sort(added), 2 * np.arange(64))
    assert_array_equal(swapped, np.where(np.arange(64) == winner, 0, winner + 1))
    assert_array_equal(after[:3], [128, winner + 1, 0x5555])


LOADS = SmallKernel(
    "const u8* x; u8* out",
    """const auto move = [&]<class T>(int part, T) {
      const T* from = offset_pointer(reinterpret_cast<const T*>(p.x), part, 160) + t;
      const T loaded = t == 0 ? ldg(from) : t == 1 ? ldcs(from) : t == 2 ? ldcg(from)
                     : t == 3 ? ldg_l2_256<false>(from) : ldg_l2_256<true>(from);
      stcs(reinterpret_cast<T*>(p.out + 160 * part) + t, loaded);
    };
    move(0, u8{}), move(1, f16{}), move(2, float{}), move(3, Vector<bf16, 4>{}), move(4, Vector<double, 4>{});""",
)


def test_loads_and_stores_of_every_width(device):
    x = words(5, 40).view(np.uint8)
    wanted = np.where(np.arange(160) < 5 * np.array([[1], [2], [4], [8], [32]]), x, 0)
    assert_array_equal(LOADS.run(device, x, np.zeros_like(x), threads=5), wanted)


ATOMIC_SUM = SmallKernel("double* total", "atomicAdd(p.total, t + 0.5);")


def test_no_atomic_addition_is_lost(device):
    assert_array_equal(ATOMIC_SUM.run(device, np.zeros(1), grid=(10, 1, 1), threads=64), [10 * 2048])


LAST_ARRIVAL = SmallKernel(
    "u32* parts; u32* out",
    """p.parts[blockIdx.x] = blockIdx.x;
    if (!arrive_last(&p.out[0], gridDim.x)) return;
    for (u32 i = 0; i < gridDim.x; i++) p.out[1] += i % 2 ? ldcg(&p.parts[i]) : ld_acquire(&p.parts[i]);""",
)


def test_only_the_last_arrival_goes_on_and_it_clears_the_counter(device):
    assert_array_equal(LAST_ARRIVAL.run(device, zeros(100), zeros(2), grid=(100, 1, 1), threads=1), [0, 4950])


LETTERS = SmallKernel(
    "u32* counter; Letter* letters; Letter* out",
    """const u32 ticket = atom_inc_relaxed(p.counter, gridDim.x);
    st_relaxed(p.letters + ticket, {float(ticket + 1), 0, 0, 0});
    if (ticket + 1 < gridDim.x) return;
    for (u32 i = 0; i < gridDim.x; i++)
      for (u32 polls = 0; !p.out[i][0]; count_poll(polls)) p.out[i] = ld_relaxed(p.letters + i);""",
    helpers="using Letter = Vector<float, 4>;",
)


def test_the_holder_of_the_last_ticket_gets_a_letter_from_every_block(device):
    letters = np.zeros((100, 4), np.float32)
    out = LETTERS.run(device, zeros(1), letters, letters.copy(), grid=(100, 1, 1), threads=1)
    assert_array_equal(out, np.outer(np.arange(1, 101), [1, 0, 0, 0]))


ENDLESS_WAIT = SmallKernel("u32* word", "for (u32 polls = 0; !ldcg(p.word); count_poll(polls)) {}")


def test_a_wait_for_a_word_that_nobody_writes_is_a_fault():
    with pytest.raises(DeviceError, match="no block has written"):
        ENDLESS_WAIT.run(Emulator(), zeros(1), threads=1)
