"""Lets one piece of array code run on NumPy and on CuPy."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array


def namespace(array: Array) -> ModuleType:
    """The library that owns `array`."""
    cupy = sys.modules.get("cupy")
    return cupy.get_array_module(array) if cupy else np


def to_host(array: Array) -> np.ndarray:
    return array if namespace(array) is np else array.get()


def offsets_of(counts: Array) -> Array:
    """Where each of these consecutive runs begins, and where the last one ends."""
    xp = namespace(counts)
    offsets = xp.zeros(len(counts) + 1, xp.int64)
    xp.cumsum(counts, dtype=xp.int64, out=offsets[1:])
    return offsets


def owners_of(offsets: Array) -> Array:
    """For each item of the consecutive runs that `offsets` bounds, the index of its run."""
    xp = namespace(offsets)
    if xp is np:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return xp.searchsorted(offsets[1:], xp.arange(int(offsets[-1])), side="right")


def distinct(values: Array) -> Array:
    """As `unique`, which in NumPy hashes and is many times slower on many integers."""
    ordered = namespace(values).sort(values)
    first = namespace(values).ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return ordered[first]


def moved(array: Array, xp: ModuleType) -> Array:
    return to_host(array) if xp is np else xp.asarray(array)
