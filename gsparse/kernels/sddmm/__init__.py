"""The sampled dense product: for each entry (i, j) of a pattern, the dot product of row i of L and row j of R.

It is the gradient of a sparse product by its matrix's values. It has one plan for each width, so it is not a family.
"""

import struct
from collections.abc import Callable
from functools import cache

from gsparse.kernels.rendering import render
from gsparse.precision import Precision
from gsparse.runtime.device import Device, Shape

THREADS = 256
DEPTH = 4  # the entries that a group of lanes has in flight
WIDEST_LOAD = 16

# Takes the addresses of L, R, the entries' rows and columns (32 bits each) and the result, and then a stream.
Sampler = Callable[[int, int, int, int, int, int], None]


@cache
def source(precision: Precision, lanes: int, vector: int) -> str:
    return render("sddmm/kernel.cu.j2", precision=precision, lanes=lanes, vector=vector, threads=THREADS, depth=DEPTH)


def alignment_of(*addresses_and_sizes: int) -> int:
    return next(size for size in (WIDEST_LOAD, 8, 4, 2, 1) if not any(each % size for each in addresses_and_sizes))


def sampler(device: Device, precision: Precision, entries: int, width: int, alignment: int) -> Sampler:
    """For at least one entry, and row-major L and R of this width whose rows begin on multiples of `alignment`."""
    vector = alignment // precision.itemsize
    lanes = min(1 << max(width // vector - 1, 0).bit_length(), 32)
    blocks = -(-entries // (THREADS // lanes * DEPTH))
    launch = device.launcher(source(precision, lanes, vector), Shape((blocks, 1, 1), THREADS))

    def sample(left: int, right: int, rows: int, columns: int, result: int, stream: int) -> None:
        launch(struct.pack("5Q2I", left, right, rows, columns, result, entries, width // vector), stream)

    return sample
