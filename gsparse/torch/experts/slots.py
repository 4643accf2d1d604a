"""The slots of an expert cache, the copies that fill them, and the products with what they hold.

On a GPU, the work has this order:

    caller's stream   directory, demanded copies | products, the next layer's attention | directory, ...
    side stream                                  | the prefetch                         |

A prefetch begins after every product that read its slot, since the directory spares those of the running layer. It ends
before the directory runs again, so no product meets half an expert, and a demand waits behind one prefetch at most.

Eager calls and replays of graphs take turns: each waits for one event, and records it when it is done. That cannot
order a replay which another thread launches in the middle of a call, so once there is a graph, each also holds a lock.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gsparse.core.errors import DeviceError
from gsparse.ops.experts import launch
from gsparse.ops.experts.directory import NONE, Directory, Policy, empty_state
from gsparse.runtime.device import Device
from gsparse.runtime.memory import Lifetime
from gsparse.torch import bridge
from gsparse.torch.experts.store import Store

if TYPE_CHECKING:
    from gsparse.runtime.device import Capture
    from gsparse.runtime.graphs import Turn

ROUTED_TOKENS = 16  # With up to so many tokens, each choice reads its expert by itself, and the host never waits.

Gate = Callable[[Tensor], Tensor]


class Streams:
    """Orders a cache's work on the emulator, where a launch is over when it returns."""

    @contextmanager
    def call(self) -> Iterator[None]:
        """Surround the launches of one call of a layer."""
        yield

    def join(self) -> int:
        """Make the caller's stream wait for the latest prefetch, and return that stream."""
        return 0

    def fork(self, enqueue: Callable[[int], None]) -> None:
        """Enqueue a prefetch on the side stream, after all that the caller's stream holds so far."""
        enqueue(0)

    def finish(self) -> None:
        """Wait for all calls and replays."""


class _SideStream:
    """A stream for prefetches. Captures have their own, so that another thread's prefetch never joins a graph."""

    def __init__(self, place: torch.device) -> None:
        self.stream, self.is_prefetching = torch.cuda.Stream(place, priority=-1), False


class GpuStreams(Streams):
    """Orders a cache's work on a GPU. Calls in flight and graphs keep `memory` alive."""

    def __init__(self, place: torch.device, device: Device, memory: list[Tensor]) -> None:
        self._place, self._gpu = place, device
        self._side = self._eager_side = _SideStream(place)
        self._captured_side, self._captured_stream = _SideStream(place), torch.cuda.current_stream(place)
        self._turns: weakref.WeakKeyDictionary[Capture, Turn] = weakref.WeakKeyDictionary()
        self._done, self._was_captured = torch.cuda.current_stream(place).record_event(), False
        self._lock = torch.zeros(1, dtype=torch.int32, device=place)
        self._acquire = launch.locker(device, self._lock.data_ptr())
        self._lifetime = Lifetime(device, *memory, self._lock, self._done)

    @contextmanager
    def call(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._place)
        capture = self._lifetime.join_capture(stream.cuda_stream)
        self._side = self._captured_side if capture else self._eager_side
        with self._captured_call(stream, capture) if capture else self._eager_call(stream):
            yield

    def join(self) -> int:
        stream = torch.cuda.current_stream(self._place)
        if self._side.is_prefetching:
            self._side.is_prefetching = False
            stream.wait_stream(self._side.stream)
        return stream.cuda_stream

    def fork(self, enqueue: Callable[[int], None]) -> None:
        self._side.stream.wait_stream(torch.cuda.current_stream(self._place))
        enqueue(self._side.stream.cuda_stream)
        self._side.is_prefetching = True

    def finish(self) -> None:
        torch.cuda.synchronize(self._place)

    @contextmanager
    def _eager_call(self, stream: "torch.cuda.Stream") -> Iterator[None]:
        stream.wait_event(self._done)
        if self._was_captured:
            self._acquire(stream.cuda_stream)
        try:
            yield
        finally:
            if self._side.is_prefetching:  # The turn ends after the prefetch, while the caller's stream goes on.
                self._side.is_prefetching = False
                self._side.stream.wait_stream(stream)
                stream = self._side.stream
            if self._was_captured:
                with torch.cuda.stream(stream):
                    self._lock.zero_()
            stream.record_event(self._done)
            self._lifetime.record_call(stream.cuda_stream)

    @contextmanager
    def _captured_call(self, stream: "torch.cuda.Stream", capture: "Capture") -> Iterator[None]:
        """Record a call in a graph, whose turn lasts from its first call to its last."""
        from gsparse.runtime.graphs import Turn  # Importing it needs the CUDA driver.

        if capture not in self._turns:
            self._was_captured, self._side.is_prefetching = True, False
            with self._gpu.active():
                self._turns[capture] = Turn(self._gpu, stream.cuda_stream, self._done.cuda_event, self._lock.data_ptr())
                self._acquire(stream.cuda_stream)
                self._turns[capture].extend(stream.cuda_stream)
        elif stream != self._captured_stream:
            stream.wait_stream(self._captured_stream)
        self._captured_stream = stream
        yield
        with self._gpu.active():
            self._turns[capture].extend(stream.cuda_stream)


class Slots:
    """The cache's memory in one place, with a pool of slots for each projection."""

    def __init__(self, stores: Sequence[Store], count: int, place: torch.device) -> None:
        self.stores, self.count, self.place = stores, count, place
        self.layers, self.experts = len(stores[0].layers), len(stores[0].layers[0])
        self.pools = [torch.empty(count, store.nbytes, dtype=torch.uint8, device=place) for store in stores]

    def state(self) -> np.ndarray:
        """Return the directory's state, once all calls so far have ended."""
        raise NotImplementedError

    def outputs(self, layer: int, x: Tensor, chosen: Tensor, gate: Gate) -> Tensor:
        """Return the output of each choice's expert. If those might not fit together, several rounds add theirs up."""
        step = self.experts if min(self.experts, chosen.numel()) <= self.count else self.count
        total = None
        for first in range(0, self.experts, step):
            slots = self._fetch(layer, chosen, range(first, min(first + step, self.experts)))
            part = self._multiply(x, slots, gate)
            total = part if total is None else total + part
        return total

    def _fetch(self, layer: int, chosen: Tensor, served: range) -> Tensor:
        """Load the chosen experts that lie in `served`, and return the slot of each choice."""
        raise NotImplementedError

    def _multiply(self, x: Tensor, slots: Tensor, gate: Gate) -> Tensor:
        """Run the experts one after another, each on all its tokens."""
        in_order, choices = slots.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in in_order.cpu().unique_consecutive(return_counts=True))
        y = x.new_zeros(slots.numel(), x.shape[1])
        for slot, marks, own in zip(used, in_order.split(counts), choices.split(counts), strict=True):
            if slot != NONE:
                inner = gate(self._product(0, x[own // slots.shape[1]], slot, marks))
                y[own] = self._product(1, inner, slot, marks)
        return y

    def _product(self, projection: int, x: Tensor, slot: int, marks: Tensor) -> Tensor:
        """Multiply `x` by the expert in `slot`. `marks` holds that number where `x` lies, for a kernel to read."""
        return torch.nn.functional.linear(x, self.stores[projection].weight(self.pools[projection][slot]))


class HostSlots(Slots):
    """Slots on the CPU, to check a model and count what a GPU would copy. They decode experts at each use."""

    def __init__(self, stores: Sequence[Store], count: int, policy: Policy) -> None:
        super().__init__(stores, count, torch.device("cpu"))
        self._directory = Directory(self.layers, self.experts, count, policy)

    def state(self) -> np.ndarray:
        return self._directory.state

    def _fetch(self, layer: int, chosen: Tensor, served: range) -> Tensor:
        decision = self._directory.decide(layer, chosen.numpy(), served)
        for source, copies in ((layer, decision.demanded), (layer + 1, decision.guessed)):
            for expert, slot in copies:
                for store, pool in zip(self.stores, self.pools, strict=True):
                    pool[slot] = store.layers[source][expert]
        return torch.from_numpy(decision.slots)


class DeviceSlots(Slots):
    """Slots on a device. The directory and the copies are kernels too, so the host never learns the routing."""

    def __init__(
        self, stores: Sequence[Store], count: int, policy: Policy, place: torch.device, device: Device
    ) -> None:
        super().__init__(stores, count, place)
        _check_kernels(device, stores, policy)
        self._device, self._wide_is_checked = device, False
        empty = empty_state(self.layers, self.experts)
        self._layout, self._guesses = empty.dtype, policy.name != "lru"
        self._state = torch.from_numpy(empty.reshape(1).view(np.uint8)).to(place)
        self._table = torch.from_numpy(policy.table).to(place)
        memory = [*self.pools, self._state, self._table, *(layer for store in stores for layer in store.layers)]
        self._streams = Streams() if device.emulated else GpuStreams(place, device, memory)
        self._directory = launch.DirectoryKernel(device, self.layers, self.experts, policy.name)
        self._copiers = {
            kind: [self._copier(device, kind, layer) for layer in range(self.layers)]
            for kind in ("demanded", "guessed")
        }
        self._products: list[Any] = [_products(device, *each) for each in zip(stores, self.pools, strict=True)]

    def state(self) -> np.ndarray:
        self._streams.finish()
        return self._state.cpu().numpy().view(self._layout).reshape(())

    def outputs(self, layer: int, x: Tensor, chosen: Tensor, gate: Gate) -> Tensor:
        if len(x) > ROUTED_TOKENS:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                raise DeviceError(f"a CUDA graph can hold calls of cached experts with at most {ROUTED_TOKENS} tokens")
            if not self._wide_is_checked:
                for layout in filter(None, (store.layout for store in self.stores)):
                    launch.check_tile_products(self._device, layout, len(x))
                self._wide_is_checked = True
        with self._streams.call():
            return super().outputs(layer, x, chosen, gate)

    def _copier(self, device: Device, kind: str, layer: int) -> Callable[[int], None]:
        matrices = [
            launch.Matrices(store.layers[layer].data_ptr(), pool.data_ptr(), store.nbytes)
            for store, pool in zip(self.stores, self.pools, strict=True)
        ]
        return launch.copier(device, self._state.data_ptr() + self._layout.fields[kind][1], *matrices)  # type: ignore[index]

    def _fetch(self, layer: int, chosen: Tensor, served: range) -> Tensor:
        slots, stream = torch.empty_like(chosen, dtype=torch.int32), self._streams.join()
        addresses = [each.data_ptr() for each in (self._state, self._table, chosen, slots)]
        sizes = len(self._table), self.count, layer, len(chosen), chosen.numel(), served.start, served.stop
        self._directory(addresses, sizes, stream)
        self._copiers["demanded"][layer](stream)
        if self._guesses and served.stop == self.experts and layer + 1 < self.layers:
            self._streams.fork(self._copiers["guessed"][layer + 1])
        return slots

    def _multiply(self, x: Tensor, slots: Tensor, gate: Gate) -> Tensor:
        if len(x) <= ROUTED_TOKENS:
            return self._routed(1, gate(self._routed(0, x, slots)), slots)
        return super()._multiply(x, slots, gate)

    def _routed(self, projection: int, x: Tensor, slots: Tensor) -> Tensor:
        x, choices = _aligned(x), slots.numel()
        y = x.new_empty(choices, self.stores[projection].shape[0])
        addresses = slots.data_ptr(), x.data_ptr(), y.data_ptr()
        self._products[projection](*addresses, choices, choices // len(x), bridge.stream_of(x))
        return y

    def _product(self, projection: int, x: Tensor, slot: int, marks: Tensor) -> Tensor:
        if not self.stores[projection].layout:
            return super()._product(projection, x, slot, marks)
        x, y = _aligned(x), x.new_empty(len(x), self.stores[projection].shape[0])
        self._products[projection](marks.data_ptr(), x.data_ptr(), y.data_ptr(), 1, 1, bridge.stream_of(x), len(x))
        return y


def create_slots(place: torch.device, stores: Sequence[Store], count: int, policy: Policy) -> Slots:
    device = bridge.device_for(place)
    with bridge.cupy_scope(place), torch.inference_mode(False):
        if device is None:
            return HostSlots(stores, count, policy)
        for store in stores if place.type == "cuda" else ():
            store.pin()
        return DeviceSlots(stores, count, policy, place, device)


def _check_kernels(device: Device, stores: Sequence[Store], policy: Policy) -> None:
    """Check every kernel that a graph can hold. The kernel for more tokens is checked when it is first needed."""
    launch.check_directory(device, len(stores[0].layers), len(stores[0].layers[0]), policy.name)
    launch.check_copier(device)
    launch.check_locker(device)
    for store in stores:
        if store.layout:
            launch.check_tile_products(device, store.layout, 1)
        else:
            launch.check_dense_products(device, store.shape, bridge.precision_of(store.dtype))


def _products(device: Device, store: Store, pool: Tensor) -> launch.DenseProducts | launch.TileProducts:
    if store.layout:
        return launch.TileProducts(device, store.layout, bridge.array_of(pool))
    return launch.DenseProducts(device, store.shape, bridge.precision_of(store.dtype), bridge.array_of(pool))


def _aligned(x: Tensor) -> Tensor:
    return x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
