"""Draws legal plans from the whole space, and checks a plan on a matrix."""

import functools
from dataclasses import replace

import numpy as np

from gsparse.api.operator import Operator
from gsparse.matrices.convert import to_csr
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.boxes.parts import LEVELS, PARTITIONS, Cut, Part
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.product import Product
from gsparse.runtime.emulator import LIKE_H100
from tests.matrix_cases import integers, scattered
from tests.products import assert_multiplies, assert_rounds_from, on_device
from tests.sanitizer import run_sanitized

SWITCHES = "similar", "interleave", "narrow", "relative", "arithmetic", "stream_a", "stream_c", "atomic"
WIDEST = 1500  # the drawn plans are legal for matrices with up to so many columns


def _part(draw, longest, until):
    levels = [level for level in LEVELS[::-1] if draw.random() < 0.45] or [draw.choice(LEVELS)]
    sizes = {"block": (1, 2, 8, 50, 256, 1000), "warp": (1, 2, 4, 7, 32, 100), "thread": (1, 2, 3, 8, 33)}
    cuts = tuple(Cut(level, draw.choice(PARTITIONS), draw.choice(sizes[level])) for level in levels)
    return Part(cuts, draw.choice(LEVELS), longest, until, draw.random() < 0.5, draw.choice((1, 2, 4, 8)))


@functools.cache
def _widest(precision):
    return to_csr(scattered(1, WIDEST, 0.01), precision)


def boxes_plan(draw, precision, **fixed):
    while True:
        bounded = range(draw.choice((0, 1, 1, 2, 3)))
        bounds = [(draw.choice((None, 0, 3, 32, 70)), draw.choice((None, None, 1, 5, 30))) for _ in bounded]
        plan = BoxesPlan(
            "custom",
            tuple(_part(draw, *each) for each in [*bounds, (None, None)]),
            lanes=draw.choice((1, 2, 4, 8, 16, 32)),
            vector=draw.choice((1, 2, 4, 8)),
            vectors=draw.choice((1, 2, 4)),
            block_size=draw.choice((32, 64, 128, 256, 512, 1024)),
            bundle=draw.choice((1, 1, 2, 4, 8)),
            growth=draw.choice((1.0, 1.5, 4.0)),
            **{switch: draw.random() < 0.5 for switch in SWITCHES},
        )
        plan = replace(plan, **fixed)
        if plan.unsupported(_widest(precision), LIKE_H100) is None:
            return plan


def operator_of(plan, matrix, precision, device):
    """Return an operator for the plan, after asserting that its encoding decodes to the matrix bit for bit."""
    csr = to_csr(matrix, precision)
    with device.active():
        moved = csr.moved_to(device.xp)
        assert plan.unsupported(moved, device.hardware) is None
        encoding = plan.encoder(moved)(moved.values)
        decoded = encoding.decode().moved_to(np)
    for name in ("indptr", "indices", "values"):
        assert getattr(decoded, name).dtype == getattr(csr, name).dtype
        assert getattr(decoded, name).tobytes() == getattr(csr, name).tobytes(), name
    product = Product(plan, encoding, Problem(1), device, on_trial=device.emulated)  # These tests are its check.
    return Operator(product, csr.nnz, emulated_unasked=False, build_transpose=None)


def assert_is_exact(op, matrix, device, columns):
    """Assert exact products of small integers. On a GPU, the second call reuses the first one's counters."""
    assert_multiplies(op, matrix, device, columns)
    (rows, cols), dtype = matrix.shape, op.dtype
    B, old, bias = integers((cols, columns), 2), integers((rows, columns), 3), integers(rows, 4)
    out, device_bias = on_device(device, old, dtype), on_device(device, bias, dtype)
    op(on_device(device, B, dtype), out=out, bias=device_bias, alpha=-2, beta=3)
    assert_rounds_from(out, -2 * (matrix @ B) + bias[:, None] + 3 * old)


def assert_passes_under_the_sanitizer(check, seeds):
    """Call `check(seed, emulator)` in a child process, where every array has guards around it."""
    script = (
        f"from {check.__module__} import {check.__name__} as check\n"
        "from gsparse.runtime.emulator import Emulator\n"
        f"for seed in {list(seeds)}: check(seed, Emulator(seed, sanitize=True)); print(seed, flush=True)"
    )
    child = run_sanitized(script)
    assert (child.returncode, child.stdout.split()) == (0, [str(seed) for seed in seeds]), child.stderr
