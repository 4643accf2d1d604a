"""The sampled dense product: for each entry (i, j) of a pattern, the dot product of row i of L and row j of R.

It is the gradient of a sparse product by its matrix's values. It has one plan for each width, so it is not a family.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from gsparse.core.launch import Field, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.templates import make_renderer
from gsparse.runtime.checks import ensure_checked, is_within_rounding, sample_values
from gsparse.runtime.device import Device, address_of

THREADS = 256
DEPTH = 4  # the entries that a group of lanes has in flight
WIDEST_LOAD = 16

PARAMS = Struct(
    "Params",
    Field("const Piece*", "left", "the pattern's rows x pieces"),
    Field("const Piece*", "right", "the pattern's columns x pieces"),
    Field("const u32*", "rows", "the row of each entry"),
    Field("const u32*", "columns", "the column of each entry"),
    Field("Element*", "result"),
    Field("u32", "entries, pieces"),
)
_pack = PARAMS.packer("left", "right", "rows", "columns", "result", "entries", "pieces")
render = make_renderer(Path(__file__).parent)

# Takes the addresses of L, R, the entries' rows and columns (32 bits each) and the result, and then a stream.
Sampler = Callable[[int, int, int, int, int, int], None]


@cache
def source(precision: Precision, lanes: int, vector: int) -> str:
    return render(
        "kernel.cu.j2", params=PARAMS, precision=precision, lanes=lanes, vector=vector, threads=THREADS, depth=DEPTH
    )


def alignment_of(*addresses_and_sizes: int) -> int:
    return next(size for size in (WIDEST_LOAD, 8, 4, 2, 1) if not any(each % size for each in addresses_and_sizes))


def sampler(device: Device, precision: Precision, entries: int, width: int, alignment: int, stream: int = 0) -> Sampler:
    """For at least one entry, and row-major L and R of this width whose rows begin on multiples of `alignment`.

    A kernel that is new to this GPU is checked first. `stream` is that of the first call.
    """
    vector = alignment // precision.itemsize
    lanes = min(1 << max(width // vector - 1, 0).bit_length(), 32)
    name = f"the sampled product in {precision} ({lanes} lanes, vectors of {vector})"
    is_right = partial(_is_right, device, precision, lanes, vector)
    ensure_checked(device, [source(precision, lanes, vector)], name, is_right, stream)
    return _sampler(device, precision, lanes, vector, entries, width)


def _is_right(device: Device, precision: Precision, lanes: int, vector: int, stream: int) -> bool:
    """The entries fill more than one block, and the lanes take unequal shares of a row."""
    entries, width = THREADS // lanes * DEPTH + 7, (2 * lanes + 1) * vector
    (left, wide_left), (right, wide_right) = (sample_values((20, width), precision, seed) for seed in (0, 1))
    rows, columns = np.random.default_rng(0).integers(0, 20, (2, entries), np.uint32)
    arrays = list(map(device.xp.asarray, (left, right, rows, columns, precision.pack(np.full(entries, np.nan)))))
    _sampler(device, precision, lanes, vector, entries, width)(*map(address_of, arrays), stream)  # type: ignore[call-arg]
    terms = wide_left[rows] * wide_right[columns]
    return is_within_rounding(arrays[-1], terms.sum(axis=1), abs(terms).sum(axis=1), precision)


def _sampler(device: Device, precision: Precision, lanes: int, vector: int, entries: int, width: int) -> Sampler:
    blocks = -(-entries // (THREADS // lanes * DEPTH))
    launch = device.launcher(source(precision, lanes, vector), LaunchConfig((blocks, 1, 1), THREADS))

    def sample(left: int, right: int, rows: int, columns: int, result: int, stream: int) -> None:
        launch(_pack(left, right, rows, columns, result, entries, width // vector), stream)

    return sample
