"""A graph's edges in one place, with the sorted forms that its calls have needed so far."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gsparse.core.errors import InputError
from gsparse.matrices.limits import check_size
from gsparse.torch import bridge
from gsparse.torch.graphs import host
from gsparse.torch.graphs.kernels import kernels_on
from gsparse.torch.graphs.pattern import Pattern
from gsparse.torch.holder import HandleOwner

NODE_TYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class _Built(NamedTuple):
    tensors: Sequence[Tensor]
    streams: list[Any]  # The first has built them, and the others have waited for that. The CPU has none.


class Edges(HandleOwner):
    """The row and the column of each edge, in the caller's order. A message goes from a column to a row."""

    def __init__(self, indices: Tensor, shape: tuple[int, int], values: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"))  # Copying a handle to a GPU would wait for it.
        self.shape, self.values, self.dtype, self.place = shape, values, dtype, indices.device
        self.count, self._indices, self._device = indices.shape[1], indices, bridge.device_for(self.place)
        self.backend: Any = kernels_on(self._device) if self._device else host
        self._capture = self._capture_on(bridge.stream_of(indices))
        self._built: dict[tuple[Hashable, int | None], _Built] = {}
        self._remembered("indices", lambda: [indices])

    @property
    def edges(self) -> Self:
        """The custom ops ask the owner of any handle for this."""
        return self

    @property
    def indices(self) -> Tensor:
        return self._remembered("indices", lambda: [self._indices])[0]

    def pattern(self, transpose: bool) -> Pattern:
        """Return the edges sorted by row, or by column if `transpose` is set."""

        def sort() -> Pattern:
            rows, columns = self.indices[int(transpose)], self.indices[int(not transpose)]
            return Pattern.of(rows, columns, self.shape[transpose])

        return self._remembered(transpose, sort)

    def inverse_degrees(self, transpose: bool, dtype: torch.dtype) -> Tensor:
        """Return 1 over the number of edges in each row, or in each column. It is 1 where there are none."""

        def invert() -> list[Tensor]:
            return [self.pattern(transpose).offsets.diff().clamp_(min=1).to(dtype).reciprocal_()]

        return self._remembered((transpose, dtype), invert)[0]

    def _remembered(self, name: Hashable, build: Callable[[], Sequence[Tensor]]) -> Any:
        """Return what `build` gave before, if the current stream may read that."""
        stream = bridge.stream_of(self._indices)
        capture = self._capture_on(stream)
        if capture != self._capture:
            if self._capture is not None:  # Each replay of the graph that made these edges may change them.
                return build()
            assert self._device
            self._device.capture_on(stream).kept.add(self)  # type: ignore[union-attr]
        # What a capture builds exists only in its replays, so no other call may use it.
        built = self._built.get((name, None)) or self._built.get((name, capture))
        streams = [_current_stream(self.place, stream)] if self._indices.is_cuda and capture is None else []
        if built is None:
            built = self._built[name, capture] = _Built(build(), streams)
        elif streams and streams[0] not in built.streams:
            streams[0].wait_stream(built.streams[0])
            for tensor in built.tensors:
                tensor.record_stream(streams[0])
            built.streams.extend(streams)
        return built.tensors

    def _capture_on(self, stream: int) -> int | None:
        return self._device.capture_id(stream) if self._device else None

    def to(self, place: torch.device, dtype: torch.dtype) -> "Edges":
        if (place, dtype) == (self.place, self.dtype):
            return self
        bridge.precision_of(dtype)
        # A copy of values that are learnt would miss their updates, so each call converts those.
        values = self.values if self.values is None or are_learnt(self.values) else self.values.to(place, dtype)
        return Edges(self.indices.to(place), self.shape, values, dtype)

    def __reduce__(self) -> tuple:
        return Edges, (self.indices, self.shape, self.values, self.dtype)


def are_learnt(values: Tensor) -> bool:
    """Return whether training may change these values, or loading a checkpoint, which reaches frozen parameters too."""
    return values.requires_grad or isinstance(values, nn.Parameter)


@cache
def _current_stream(place: torch.device, handle: int) -> Any:
    """Return torch's object for the current stream, which has this handle. Making one takes microseconds."""
    return torch.cuda.current_stream(place)


def edges_of(edge_index: Any, values: Any, size: Any) -> Edges:
    """Check the arguments of `SparseMatrix.from_edge_index`, and copy its edges."""
    if not isinstance(edge_index, Tensor) or edge_index.layout is not torch.strided:
        raise InputError(f"edge_index must be a strided tensor of shape (2, edges), not {type(edge_index).__name__}")
    if edge_index.ndim != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in NODE_TYPES:
        given = f"{edge_index.dtype} in {tuple(edge_index.shape)}"
        raise InputError(f"edge_index must hold integers in the shape (2, edges), not {given}")
    bridge.parse_place(edge_index.device)
    if hasattr(edge_index, "sparse_size"):  # This is PyG's EdgeIndex.
        size = edge_index.sparse_size() if size is None and None not in edge_index.sparse_size() else size
        edge_index = edge_index.as_tensor()
    count = edge_index.shape[1]
    if values is not None:
        if not isinstance(values, Tensor) or values.layout is not torch.strided or values.is_complex():
            raise InputError("values must be a strided tensor of real numbers")
        if values.shape[:1] != (count,) or values.ndim > 2:
            raise InputError(f"values must have the shape ({count},) or ({count}, heads), not {tuple(values.shape)}")
        if values.device != edge_index.device:
            raise InputError(f"values are on {values.device}, but edge_index is on {edge_index.device}")
        values = values if values.is_floating_point() else values.to(torch.get_default_dtype())
    dtype = torch.get_default_dtype() if values is None else values.dtype
    bridge.precision_of(dtype)
    nodes = edge_index.long()
    sources, targets = _sides(size) if size is not None else 2 * (max(int(nodes.max()) + 1, 0) if count else 0,)
    check_size((targets, sources), count)
    return Edges(_checked_indices(nodes, sources, targets, size is None), (targets, sources), values, dtype)


def _sides(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    sides = tuple(side.item() if isinstance(side, Tensor) and side.ndim == 0 else side for side in sides)
    if len(sides) != 2 or not all(isinstance(side, Integral) and not isinstance(side, bool) for side in sides):
        raise InputError(f"size must be the number of nodes, or the pair (sources, targets), not {size!r}")
    return int(sides[0]), int(sides[1])


def _checked_indices(nodes: Tensor, sources: int, targets: int, may_wait: bool) -> Tensor:
    """Return the rows above the columns. Unless it may wait, a GPU checks them itself, before any later kernel runs."""
    rule = f"edge_index must number its sources from 0 to {sources - 1}, and its targets from 0 to {targets - 1}"
    if nodes.shape[1] and not (sources and targets):
        raise InputError(f"edge_index has edges, but the graph has {sources} sources and {targets} targets")
    inside = nodes.clamp(0, max(sources, targets) - 1)
    if sources != targets:
        inside[int(targets < sources)].clamp_(max=min(sources, targets) - 1)
    is_inside = inside == nodes
    if nodes.is_cuda and not may_wait:
        torch._assert_async(is_inside.all(), "gsparse: edge_index holds a node that is outside the graph's size")
    elif not is_inside.all():
        raise InputError(f"{rule}, but it holds {int(nodes[~is_inside][0])}")
    return inside.to(torch.int32, memory_format=torch.contiguous_format).flip(0)
