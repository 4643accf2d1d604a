"""Makes sure that the `out` of a prepared product has the pattern to which the new values belong."""

import weakref
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from gsparse.api.sparse_operands import Setting
from gsparse.core.errors import InputError
from gsparse.core.recognising import is_tensor
from gsparse.ops.spgemm.phases import Compressed

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu


class _Verified(NamedTuple):
    version: int | None
    references: list[weakref.ref]  # Their callbacks drop this record before an id in its key can be used again.


class ResultPattern:
    """The offsets and columns of a product's result.

    A matrix on the host is compared with them at each call. On a GPU that takes a wait and a pass over the columns, so
    it is done once for each matrix, and never for the product's own results.
    """

    def __init__(self, setting: Setting, offsets: Any, columns: Any) -> None:
        self._setting, self.offsets, self.columns = setting, offsets, columns
        self._verified: dict[tuple[int, ...], _Verified] = {}

    def is_verified(self, matrix: Any) -> bool:
        """A quick test, which only a CuPy matrix with known index arrays passes."""
        return (id(getattr(matrix, "indptr", None)), id(getattr(matrix, "indices", None))) in self._verified

    def remember(self, matrix: Any) -> None:
        if self._setting.home.gpu is not None:
            owners = _owners_of_pattern(matrix)
            forget = partial(self._verified.pop, key := tuple(map(id, owners)))
            self._verified[key] = _Verified(_version_of(matrix), [weakref.ref(owner, forget) for owner in owners])

    def ensure(self, out: Any, arrays: Compressed) -> None:
        """Refuses an `out` with another pattern, unless it once had this one, which is then written back."""
        home, given = self._setting.home, (arrays.offsets, arrays.columns)
        if (arrays.offsets.shape, arrays.columns.shape) != (self.offsets.shape, self.columns.shape):
            has_pattern = False
        elif home.gpu is None:
            has_pattern = all(map(np.array_equal, map(home.to_host, given), self._on_host))
        else:
            has_pattern = self._ensure_on_gpu(out, *given)
        if not has_pattern:
            raise InputError("out must be an earlier result of this product, but it has another pattern")

    def _ensure_on_gpu(self, out: Any, offsets: Any, columns: Any) -> bool:
        home, gpu = self._setting.home, cast("Gpu", self._setting.device)
        earlier, version = self._verified.get(tuple(map(id, _owners_of_pattern(out)))), _version_of(out)
        if earlier and version is not None and earlier.version == version:
            return True
        stream, index = home.stream(), home.dtype_of(self.columns)
        is_captured = gpu.capture_id(stream) is not None
        if earlier and home.is_writable(offsets, index) and home.is_writable(columns, index):
            # Most writes to a tensor change only its values, so the pattern is restored without a wait to compare it.
            runtime = gpu.xp.cuda.runtime
            for to, own in ((offsets, self.offsets), (columns, self.columns)):
                runtime.memcpyAsync(
                    home.address(to), home.address(own), own.nbytes, runtime.memcpyDeviceToDevice, stream
                )
        elif is_captured:
            raise InputError("the pattern of out cannot be checked in a graph: call with this out before the capture")
        elif not ((offsets == self.offsets).all() & (columns == self.columns).all()):
            return False
        if not is_captured:
            self.remember(out)
        return True

    @cached_property
    def _on_host(self) -> list[np.ndarray]:
        return [self._setting.working.to_host(each) for each in (self.offsets, self.columns)]


def _owners_of_pattern(matrix: Any) -> tuple[Any, ...]:
    """A tensor makes a new view of its indices at each access, so it stands for them itself."""
    return (matrix,) if is_tensor(matrix) else (matrix.indptr, matrix.indices)


def _version_of(matrix: Any) -> int | None:
    """Torch counts the writes to a tensor, except in inference mode. CuPy counts none, but replaces index arrays."""
    if not is_tensor(matrix):
        return 0
    return None if matrix.is_inference() else matrix._version
