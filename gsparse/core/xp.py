"""Lets one piece of array code run on NumPy and on CuPy."""

import sys
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array

_EXACT_CASTS = {
    ("float32", "float64"): 'asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x))',
    ("float64", "float32"): 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x))',
}


def namespace(array: Array) -> ModuleType:
    """The library that owns `array`."""
    cupy = sys.modules.get("cupy")
    return cupy.get_array_module(array) if cupy else np


def to_host(array: Array) -> np.ndarray:
    return array if namespace(array) is np else array.get()


def cast(array: Array, dtype: np.dtype | type) -> Array:
    """As `astype`, but it keeps the subnormals of float32, which CuPy's own kernels flush to zero."""
    if namespace(array) is not np and (array.dtype.name, np.dtype(dtype).name) in _EXACT_CASTS:
        return _exact_cast(array.dtype.name, np.dtype(dtype).name)(array)
    return array.astype(dtype)


def is_nonzero(array: Array) -> Array:
    """As `array != 0`, which in CuPy is false for the subnormals of float32."""
    if array.dtype != np.float32:
        return array != 0
    bits = array.view(np.uint32)
    return (bits != 0) & (bits != 1 << 31)


@cache
def _exact_cast(source: str, target: str) -> Any:
    return sys.modules["cupy"].ElementwiseKernel(f"{source} x", f"{target} y", _EXACT_CASTS[source, target], "cast")


def counts_to_offsets(counts: Array) -> Array:
    """Where each of these consecutive runs begins, and where the last one ends."""
    xp = namespace(counts)
    offsets = xp.zeros(len(counts) + 1, xp.int64)
    xp.cumsum(counts, dtype=xp.int64, out=offsets[1:])
    return offsets


def expand_offsets(offsets: Array) -> Array:
    """For each item of the consecutive runs that `offsets` bounds, the index of its run."""
    xp = namespace(offsets)
    if xp is np:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return xp.searchsorted(offsets[1:], xp.arange(int(offsets[-1])), side="right")


def sorted_unique(values: Array) -> Array:
    """As `unique`, which in NumPy hashes and is many times slower on many integers."""
    ordered = namespace(values).sort(values)
    first = namespace(values).ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return ordered[first]


def move_to(array: Array, xp: ModuleType) -> Array:
    return to_host(array) if xp is np else xp.asarray(array)


def copy_into(target: Array, source: Array) -> None:
    """Copies `source` to a contiguous `target` of the same type and shape, also between the host and a GPU."""
    if namespace(target) is namespace(source):
        target[...] = source
    elif namespace(target) is np:
        namespace(source).ascontiguousarray(source).get(out=target)
    else:
        target[...] = namespace(target).asarray(source)
