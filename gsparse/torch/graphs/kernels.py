"""Message passing with kernels. Each method computes what its namesake in host.py does.

Results and scratch memory come from torch's allocator, so calls on different streams share nothing that they write.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gsparse.core.precision import FP32
from gsparse.ops.graphs import designs
from gsparse.ops.graphs.designs import WIDEST_LOAD, Design
from gsparse.ops.graphs.launch import (
    MULTIPLYING_BLOCKS,
    RUN,
    SUMMING_BLOCKS,
    Kernel,
    NodeSum,
    Walk,
    checked_items,
    log_lanes_for,
    vector_for,
)
from gsparse.runtime.checks import ensure_checked
from gsparse.runtime.device import Device
from gsparse.torch import bridge
from gsparse.torch.graphs.checking import agrees_with_host
from gsparse.torch.graphs.pattern import Pattern, wide_type

DEGREES = Kernel(designs.DEGREES, FP32, 1)
OUTER_PRODUCTS = Kernel(designs.OUTER_PRODUCTS, FP32, 4)
# With more outputs than these, cuBLAS was faster on an H200. Its fixed cost is what counts on few nodes.
MOST_OUTPUTS, MOST_OUTPUTS_ON_FEW_NODES, FEW_NODES = 16, 32, 50_000


class Kernels:
    def __init__(self, device: Device, checks: bool = True) -> None:
        self._device, self._checks = device, checks
        self._passed: set[Kernel] = set()

    def aggregate(
        self, a: Pattern, x: Tensor, values: Tensor | None, scales: Tensor | None, scales_columns: bool
    ) -> Tensor:
        out = x.new_empty(a.height, *x.shape[1:])
        self._walk(designs.SUM, a, x, x=x, values=values, scales=scales, out=out, scales_columns=scales_columns)
        return out

    def degrees(self, edge_index: Tensor, height: int) -> Tensor:
        out, edges = edge_index.new_zeros(height, dtype=torch.int32), edge_index.shape[1]
        values = {"rows": _rows_of(edge_index)[1], "out": out.data_ptr(), "edges": edges, "height": height}
        self._enqueue(DEGREES, edges, out, values)
        return out

    def scatter(self, edge_index: Tensor, x: Tensor, degrees: Tensor | None, height: int, transpose: bool) -> Tensor:
        (depth, width), edges, ends = x.shape, edge_index.shape[1], _rows_of(edge_index)
        x, out = x.contiguous(), x.new_zeros(height, width)
        values = {
            "rows": ends[not transpose],
            "columns": ends[transpose],
            "x": x.data_ptr(),
            "degrees": 0 if degrees is None else degrees.data_ptr(),
            "out": out.data_ptr(),
            "edges": edges,
            "height": height,
            "depth": depth,
            "width": width,
            "divides_columns": transpose,
        }
        self._enqueue(_scatter_kernel(x.dtype, degrees is not None), -(-edges // RUN) * width, x, values)
        return out

    def sddmm(self, a: Pattern, left: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty(a.edges, left.shape[1], dtype=wide_type(left.dtype))
        self._dots(designs.SDDMM, a.edges, left, **a._asdict(), left=left, right=right, out=out)
        return out

    def extreme(
        self, a: Pattern, x: Tensor, values: Tensor | None, sign: int, training: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = x.new_empty(a.height, *x.shape[1:])
        ties = torch.empty_like(out, dtype=wide_type(x.dtype)) if training else None
        self._walk(designs.EXTREME, a, x, x=x, values=values, out=out, ties=ties, sign=sign)
        return out, ties

    def extreme_backward(
        self, transpose: Pattern, x: Tensor, values: Tensor | None, extremes: Tensor, shares: Tensor
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._walk(
            designs.EXTREME_BACKWARD, transpose, x, x=x, values=values, extremes=extremes, shares=shares, out=out
        )
        return out

    def extreme_sddmm(self, a: Pattern, x: Tensor, values: Tensor, extremes: Tensor, shares: Tensor) -> Tensor:
        out = values.new_empty(values.shape)
        operands = {"x": x, "values": values, "extremes": extremes, "shares": shares, "out": out}
        self._dots(designs.EXTREME_SDDMM, a.edges, x, **a._asdict(), **operands)
        return out

    def softmax(self, a: Pattern, rows: Tensor, scores: Tensor) -> Tensor:
        scores, heads, items = _readable(scores), scores.shape[1], checked_items(scores.numel())
        summary, out = scores.new_empty(a.height, heads, 2), scores.new_empty(scores.shape)
        self._walk(designs.SOFTMAX, a, scores[..., None], scores=scores, softmax=summary)
        operands = {"rows": rows, "items": items, "heads": heads, "scores": scores, "softmax": summary, "out": out}
        self._launch(_kernel_for(designs.NORMALISE, scores[..., None], operands), items, scores, operands)
        return out

    def attention(
        self,
        a: Pattern,
        x: Tensor,
        sources: Tensor,
        targets: Tensor,
        values: Tensor | None,
        slope: float,
        training: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        out, summary = x.new_empty(a.height, *x.shape[1:]), targets.new_empty(*targets.shape, 2)
        derivatives = torch.empty_like(out) if training else None
        inputs = {"x": x, "source_scores": sources, "target_scores": targets, "values": values, "negative_slope": slope}
        self._walk(designs.ATTENTION, a, x, **inputs, out=out, derivatives=derivatives, softmax=summary)
        return out, derivatives, summary

    def attention_backward(
        self,
        transpose: Pattern,
        gradient: Tensor,
        x: Tensor,
        sources: Tensor,
        targets: Tensor,
        values: Tensor | None,
        slope: float,
        out: Tensor,
        derivatives: Tensor,
        summary: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        shared = {"gradient": _readable(gradient), "targets": targets.new_empty(*targets.shape, 4)}
        of_x, of_targets = x.new_empty(x.shape), targets.new_empty(targets.shape)
        inputs = {"out": out, "derivatives": derivatives, "target_scores": targets, "softmax": summary}
        self._dots(designs.ATTENTION_TARGETS, len(out), out, **shared, **inputs, of_scores=of_targets)
        by_piece = sources.new_empty(*sources.shape, x.shape[2] // vector_for(x.shape[2], bridge.PRECISIONS[x.dtype]))
        inputs = {"x": x, "source_scores": sources, "values": values, "negative_slope": slope}
        self._walk(designs.ATTENTION_SOURCES, transpose, x, **shared, **inputs, of_x=of_x, of_scores=by_piece)
        return of_x, by_piece.sum(2), of_targets

    def bias_gradient(self, gradient: Tensor, activations: Tensor | None) -> tuple[Tensor, Tensor]:
        passed = None if activations is None else gradient.new_empty(gradient.shape)
        operands = {"gradient": gradient, "activations": activations, "passed": passed}
        kernel, (nodes, width) = _kernel_for(designs.COLUMN_SUMS, gradient[:, None], operands), gradient.shape
        work = NodeSum.over(nodes, width // kernel.vector, SUMMING_BLOCKS * self._device.hardware.multiprocessors)
        return gradient if passed is None else passed, self._sum_nodes(kernel, work, width, gradient, operands)

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """cuBLAS pads a narrow result to whole tiles, and so wastes most of its work on it."""
        (nodes, outputs), inputs, (design, _, vector, _) = gradient.shape, x.shape[1], OUTER_PRODUCTS
        most = MOST_OUTPUTS_ON_FEW_NODES if nodes <= FEW_NODES else MOST_OUTPUTS
        if x.dtype is not torch.float32 or outputs > most or outputs % vector or inputs % vector:
            return gradient.t() @ x
        items = inputs // vector * -(-outputs // design.state[0])
        work = NodeSum.over(nodes, items, MULTIPLYING_BLOCKS * self._device.hardware.multiprocessors)
        operands = {"gradient": gradient, "x": x, "inputs": inputs // vector, "outputs": outputs // vector}
        return self._sum_nodes(OUTER_PRODUCTS, work, outputs * inputs, x, operands).view(outputs, inputs)

    def _sum_nodes(self, kernel: Kernel, work: NodeSum, width: int, like: Tensor, operands: dict[str, Any]) -> Tensor:
        """Launch a kernel that leaves `width` sums for each group of nodes, and add those."""
        sums = like.new_empty(work.groups, width, dtype=wide_type(like.dtype))
        self._launch(kernel, work.threads, like, operands | work._asdict() | {"out": sums})
        operands = {"gradient": sums, "activations": None, "passed": None, "out": (out := sums.new_empty(width))}
        kernel = _kernel_for(designs.COLUMN_SUMS, sums[:, None], operands)
        work = NodeSum.of_groups(work.groups, width // kernel.vector)
        self._launch(kernel, work.threads, like, operands | work._asdict())
        return out.to(like.dtype)

    def _walk(self, design: Design, a: Pattern, like: Tensor, /, **operands: Any) -> None:
        """Launch a kernel that reduces rows, for features with the type, the heads and the width of `like`."""
        kernel = _kernel_for(design, like, operands)
        height, edges, heads, span = a.height, a.edges, like.shape[1], like.shape[2] // kernel.vector
        walk = Walk.over(height, edges, heads * span, self._device.hardware)
        slots = walk.tasks * heads * span
        parts = like.new_empty(slots * design.state_bytes(kernel.precision, kernel.vector), dtype=torch.uint8)
        operands.update(zip(a._fields, a, strict=True), parts=parts, counters=a.rows.new_zeros(slots))
        operands.update(height=height, edges=edges, heads=heads, span=span, tasks=walk.tasks, log_chunk=walk.log_chunk)
        self._launch(kernel, walk.threads, like, operands)

    def _dots(self, design: Design, count: int, like: Tensor, /, **operands: Any) -> None:
        """Launch a kernel that takes dot products over each head of `count` edges or nodes."""
        kernel = _kernel_for(design, like, operands)
        items, span = checked_items(count * like.shape[1]), like.shape[2] // kernel.vector
        operands |= {"items": items, "heads": like.shape[1], "span": span, "log_lanes": log_lanes_for(span)}
        self._launch(kernel, items << operands["log_lanes"], like, operands)

    def _launch(self, kernel: Kernel, threads: int, like: Tensor, operands: dict[str, Any]) -> None:
        tensors = []  # Any copies must live until the launch.
        for name in kernel.design.pointers:
            if operands[name] is not None:
                tensors.append(_readable(operands[name]))
            operands[name] = 0 if operands[name] is None else tensors[-1].data_ptr()
        self._enqueue(kernel, threads, like, operands)

    def _enqueue(self, kernel: Kernel, threads: int, like: Tensor, values: dict[str, Any]) -> None:
        if not threads:
            return
        stream = bridge.stream_of(like)
        if self._checks and kernel not in self._passed:
            is_right = partial(agrees_with_host, Kernels(self._device, checks=False), kernel, like.device)
            ensure_checked(self._device, [kernel.source], kernel, lambda _: is_right(), stream)
            self._passed.add(kernel)
        kernel.launch(self._device, threads, values, stream)


kernels_on = cache(Kernels)


def _kernel_for(design: Design, like: Tensor, operands: dict[str, Any]) -> Kernel:
    precision = bridge.PRECISIONS[like.dtype]
    given = tuple(name for name in design.optional if operands[name] is not None)
    return Kernel(design, precision, vector_for(like.shape[2], precision), given)


@cache
def _scatter_kernel(dtype: torch.dtype, divides: bool) -> Kernel:
    return Kernel(designs.SCATTER, bridge.PRECISIONS[dtype], 1, ("degrees",) * divides)


def _rows_of(edge_index: Tensor) -> tuple[int, int]:
    """Return the addresses of a contiguous edge_index's sources and targets. Views would take microseconds."""
    start = edge_index.data_ptr()
    return start, start + edge_index.nbytes // 2


def _readable(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous and aligned, as every new one is, so that no layout needs a kernel of its own."""
    if tensor.is_contiguous() and tensor.data_ptr() % WIDEST_LOAD == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
