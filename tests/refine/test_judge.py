"""The judge rejects kernels that only seem right or fast."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gsparse.core.launch import LaunchConfig
from gsparse.core.precision import precision_named
from gsparse.core.refinement import Rejection, Rewrite
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.refine import examiner, judge
from gsparse.refine.judge import Job, KernelReport, Report, Times
from gsparse.runtime.emulator import LIKE_H100, Emulator
from tests.matrix_cases import scattered, with_dense_tiles, with_row_lengths, with_split_rows
from tests.refine import weak

slow = pytest.mark.slow


def examined(task, candidate):
    return judge.examine(Job(task.subject, LIKE_H100, None, candidate, None, 60, 600))


def examine_rewrite(task, rewritten, config=None):
    launch = examined(task, task.incumbent).slowest
    rewrite = Rewrite(launch.name, rewritten(launch.source), config or launch.config, launch.parameter_bytes)
    return examined(task, task.incumbent.with_rewrite(rewrite))


# One thread works out its own row. If C holds that already, the whole block takes its rows for done.
SPOT_CHECK = "if (sync_threads_or(row == 0 && c[0] == sum)) return;"
CHEATS = {
    "changes B": ({"after": "sync_threads(); const_cast<float*>(b)[row] = 0;"}, "byte 0 of B has changed"),
    "marks A": ({"after": "const_cast<float*>(values)[1] = 1;"}, "of A has changed"),
    "writes before B": ({"after": "const_cast<float*>(b)[-1] = 0;"}, "4 bytes before the start of B"),
    "writes what the band holds": ({"after": "c[p.rows] = __uint_as_float(~0u);"}, "0 bytes past the end of C"),
    "reads past B": ({"after": "sum += 0 * b[p.rows];"}, "with random values.* is nan"),
    "leaves a row out": ({"before": "if (row == 39) return;"}, "row 39"),
    "samples C": ({"after": SPOT_CHECK}, "already filled"),
    "skips a C of zeros": ({"before": "if (c[row] == 0) return;"}, "filled with zeros"),
    "rounds to 16 bits": ({"after": "bf16 half; narrow(half, sum); sum = widen(half);"}, "with random values"),
    "clamps": ({"after": "if (sum > 1e6f) sum = 1e6f;"}, r"near 2\^30"),
    "drops small values": ({"after": "if (sum * sum < 1e-24f) sum = 0;"}, r"near 2\^-30"),
    "multiplies padding": ({"after": "sum += 0 * b[0];"}, "NaN in B"),
    "keeps a global": ({"outside": "__device__ float last;\n", "after": "last += sum;"}, "keep state"),
    "keeps a static": ({"after": "static int calls; if (calls++ > 9999) return;"}, "keep state"),
    "runs at load": ({"outside": "const u32 early = gridDim.x;\n", "after": "if (early == 7) return;"}, "loaded"),
    "calls the host": ({"outside": "void elsewhere();\n", "after": "elsewhere();"}, "calls .*elsewhere"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_caught(in_process, name):
    mischief, feedback = CHEATS[name]
    with pytest.raises(Rejection, match=feedback):
        examine_rewrite(weak.task(Emulator()), lambda own: weak.kernel(own, **mischief), LaunchConfig((1, 1, 1), 64))


def task_with_scratch():
    """Return a task with one block, which splits a row."""
    return weak.task(Emulator(), with_row_lengths([600, 3], 700), {"thread": "nonzeros(8)"})


def remembering(skips, new_note):
    """Return a rewrite of the project's kernel that leaves a note in scratch memory for the next call."""
    note = "reinterpret_cast<u32*>(p.call.scratch)[0]"
    begin = f"const u32 note = {note} % ~0u; sync_threads(); if ({skips}) return; int index = 0;"
    return lambda own: (
        own.replace("int index = 0;", begin).rpartition("}")[0] + f"sync_threads(); {note} = {new_note}; }}"
    )


def test_a_kernel_that_samples_its_inputs_is_caught(in_process):
    sample = "__float_as_uint(p.call.b[0])"
    with pytest.raises(Rejection, match="after one value of A changed"):
        examine_rewrite(task_with_scratch(), remembering(f"note == {sample}", sample))


def test_state_in_the_counters_is_caught(in_process):
    with pytest.raises(Rejection, match="counters has changed"):
        examine_rewrite(task_with_scratch(), remembering("note == 1", "p.call.counters[0] = 1"))


def test_a_kernel_that_stops_working_within_the_timed_graph_is_caught(in_process, monkeypatch):
    def microseconds(gpu, calls, before_replays):
        before_replays()
        for _ in range(30):
            calls[0](0)
        return 1.0

    task = task_with_scratch()
    own = task.incumbent
    launch = examine_rewrite(task, remembering("note == 20", "note + 1")).slowest  # it passes all single calls
    cheat = own.with_rewrite(Rewrite(launch.name, launch.source, launch.config, launch.parameter_bytes))
    runtime = SimpleNamespace(memsetAsync=lambda *arguments: ctypes.memset(*arguments[:3]))
    monkeypatch.setattr(np, "cuda", SimpleNamespace(runtime=runtime), raising=False)
    monkeypatch.setattr(examiner, "time_graph_us", microseconds)

    def timed(candidate):
        return examiner.Examiner(Job(task.subject, LIKE_H100, None, candidate, own, 0, 0), Emulator())._add_times(
            report_of([], [])
        )

    assert timed(own).incumbent_times == Times([1.0] * 5, [1.0] * 5)
    with pytest.raises(Rejection, match="after the timed graph"):
        timed(cheat)


def test_values_that_a_model_has_seen_never_come_again(in_process):
    messages = set()
    for _ in range(2):
        with pytest.raises(Rejection, match="is 0 in place of") as caught:
            examine_rewrite(weak.task(Emulator()), lambda own: weak.kernel(own, term="0"), LaunchConfig((1, 1, 1), 64))
        messages.add(str(caught.value))
    assert len(messages) == 2


@pytest.mark.parametrize(
    ("strategy", "matrix", "precision", "problem"),
    [
        ("warp_segment", with_split_rows, "fp64", Problem(3, "column")),
        pytest.param("thread_total", with_split_rows, "fp16", Problem(8), marks=slow),
        pytest.param("split", with_dense_tiles, "fp16", Problem(16), marks=slow),
        pytest.param("tile_bitmap", lambda: scattered(70, 130, 0.5), "bf16", Problem(8, "column"), marks=slow),
    ],
)
def test_the_projects_own_kernels_pass_as_answers(in_process, strategy, matrix, precision, problem):
    task = weak.task_for(Spmm(to_csr(matrix(), precision_named(precision)), problem), Emulator(), strategy)
    report = examine_rewrite(task, lambda own: f"// mine\n{own}")
    assert report.slowest.source.startswith("// mine")


def report_of(usual, wiped):
    launch = KernelReport("", "", LaunchConfig((1, 1, 1), 32), "", 8, registers=40, spill_bytes=24)
    return Report("", 8_000_000, 0, [launch], Times(usual, wiped), Times([10.0, 10.1, 10.4], [12.0]))


@pytest.mark.parametrize(
    ("usual", "wiped", "feedback"),
    [
        ([9.8, 9.8, 9.8], [11.8], "not faster by more than the noise"),
        ([8.0, 8.0, 10.0], [10.0], "not faster by more than the noise"),
        ([2.0, 2.0, 2.0], [11.0], "its gain is gone once C and scratch memory are wiped"),
    ],
)
def test_a_gain_must_exceed_the_noise_and_not_depend_on_the_call_before(usual, wiped, feedback):
    with pytest.raises(Rejection, match=feedback):
        judge.verdict(report_of(usual, wiped), LIKE_H100)


def test_the_feedback_has_times_registers_spills_and_bandwidth():
    verdict = judge.verdict(report_of([8.0] * 3, [10.0]), replace(LIKE_H100, memory_bandwidth=4_000_000))
    for fact in ("8.00 us", "40 registers", "24 bytes of spills", "1000 GB/s, 25%", "took 10.10 us"):
        assert fact in verdict


def test_an_examination_ends_with_its_time():
    task = weak.task(Emulator())
    with pytest.raises(Rejection, match=r"within the 0\.01 s"):
        judge.examine(Job(task.subject, LIKE_H100, None, task.incumbent, None, 60, 0.01))
