"""The cache in one place: its slots, what fills them, and the products with what they hold."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsparse.core.errors import DeviceError
from gsparse.ops.experts import check, launch
from gsparse.ops.experts.directory import NONE, Directory, Policy, empty_state
from gsparse.runtime.device import Device
from gsparse.torch import bridge
from gsparse.torch.experts.store import Store
from gsparse.torch.experts.streams import GpuStreams, Streams

ROUTED_TOKENS = 16  # up to so many, each choice reads its expert by itself, and the host never waits

Gate = Callable[[Tensor], Tensor]


class Slots:
    def __init__(self, stores: Sequence[Store], count: int, place: torch.device) -> None:
        self.stores, self.count, self.place = stores, count, place
        self.layers, self.experts = len(stores[0].layers), len(stores[0].layers[0])
        self.pools = [torch.empty(count, store.nbytes, dtype=torch.uint8, device=place) for store in stores]

    def state(self) -> np.ndarray:
        """The directory's, once all calls so far have ended."""
        raise NotImplementedError

    def outputs(self, layer: int, x: Tensor, chosen: Tensor, gate: Gate) -> Tensor:
        """Of each choice's expert. If those might not fit together, each round serves some and gives others zeros."""
        step = self.experts if min(self.experts, chosen.numel()) <= self.count else self.count
        total = None
        for first in range(0, self.experts, step):
            slots = self._fetch(layer, chosen, range(first, min(first + step, self.experts)))
            part = self._multiply(x, slots, gate)
            total = part if total is None else total + part
        return total

    def _fetch(self, layer: int, chosen: Tensor, served: range) -> Tensor:
        """The slot of each choice, filled."""
        raise NotImplementedError

    def _multiply(self, x: Tensor, slots: Tensor, gate: Gate) -> Tensor:
        """Expert by expert, each with all its tokens."""
        in_order, choices = slots.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in in_order.cpu().unique_consecutive(return_counts=True))
        y = x.new_zeros(slots.numel(), x.shape[1])
        for slot, marks, own in zip(used, in_order.split(counts), choices.split(counts), strict=True):
            if slot != NONE:
                inner = gate(self._product(0, x[own // slots.shape[1]], slot, marks))
                y[own] = self._product(1, inner, slot, marks)
        return y

    def _product(self, projection: int, x: Tensor, slot: int, marks: Tensor) -> Tensor:
        """`marks` begins with `slot`, in the place of `x`."""
        return torch.nn.functional.linear(x, self.stores[projection].weight(self.pools[projection][slot]))


class HostSlots(Slots):
    """For checking a model, and for counting what a GPU would copy. Compressed experts are decoded at each use."""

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
    """The directory and the copies are kernels too, so the host never needs to learn the routing."""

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
        self._directory = launch.Directory(device, self.layers, self.experts, policy.name)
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
                    check.check_tile_products(self._device, layout, len(x))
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


def slots_in(place: torch.device, stores: Sequence[Store], count: int, policy: Policy) -> Slots:
    device = bridge.device_for(place)
    with bridge.preparing(place), torch.inference_mode(False):
        if device is None:
            return HostSlots(stores, count, policy)
        for store in stores if place.type == "cuda" else ():
            store.pin()
        return DeviceSlots(stores, count, policy, place, device)


def _check_kernels(device: Device, stores: Sequence[Store], policy: Policy) -> None:
    """Checks all that a graph can hold. The kernel for more tokens is checked when it is first needed."""
    check.check_directory(device, len(stores[0].layers), len(stores[0].layers[0]), policy.name)
    check.check_copier(device)
    check.check_locker(device)
    for store in stores:
        if store.layout:
            check.check_tile_products(device, store.layout, 1)
        else:
            check.check_dense_products(device, store.shape, bridge.precision_of(store.dtype))


def _products(device: Device, store: Store, pool: Tensor) -> launch.DenseProducts | launch.TileProducts:
    if store.layout:
        return launch.TileProducts(device, store.layout, bridge.array_of(pool))
    return launch.DenseProducts(device, store.shape, bridge.precision_of(store.dtype), bridge.array_of(pool))


def _aligned(x: Tensor) -> Tensor:
    return x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
