"""Bounds the temporary arrays of work on a large matrix, by cutting that work into slabs."""

from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, distinct, namespace, to_host


class Workspace(NamedTuple):
    """The library that works on a matrix, and the memory that its temporary arrays may take."""

    xp: ModuleType
    slab_bytes: int  # for one slab
    whole_bytes: int  # for work that cannot be cut into slabs, such as a sort of all rows

    def library_for(self, nbytes: int) -> ModuleType:
        """Work that cannot be cut into slabs goes to the host if it needs too much memory."""
        return self.xp if nbytes <= self.whole_bytes else np

    def items(self, bytes_each: float) -> int:
        """The number of items in a slab, if the temporary arrays take so many bytes for each."""
        return max(int(self.slab_bytes / bytes_each), 1)

    def ranges(self, count: int, bytes_each: float) -> list[slice]:
        step = self.items(bytes_each)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def row_ranges(self, offsets: Array, bytes_each: float, height: int = 1) -> list[slice]:
        """Slabs of the rows that `offsets` bounds, in whole groups of `height` rows. A row counts as one more entry."""
        xp, rows, most = namespace(offsets), len(offsets) - 1, self.items(bytes_each)
        total = int(offsets[-1]) + rows
        if total <= most:
            return [slice(0, rows)] if rows else []
        before = xp.arange(0, rows, height)
        before += offsets[:-1:height]
        firsts = distinct(to_host(xp.searchsorted(before, xp.arange(0, total, most), side="right")) - 1) * height
        return [slice(*ends) for ends in pairwise([*firsts.tolist(), rows])]


# Slabs that fit a CPU's caches keep NumPy's time in proportion to the entries.
HOST_WORKSPACE = Workspace(np, 2**23, 2**63)


def default_workspace(xp: ModuleType) -> Workspace:
    """On a GPU, large slabs take the fewest launches."""
    return HOST_WORKSPACE if xp is np else Workspace(xp, 2**31, 2**63)
