"""Working memory for kernels: never shared between streams or graphs, and ready before a capture needs it."""

import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, cast

from gsparse.runtime.device import Device, address_of
from gsparse.runtime.lifetime import stream_key

if TYPE_CHECKING:
    from gsparse.runtime.gpu import Gpu
    from gsparse.runtime.graphs import Capture


class Need(NamedTuple):
    nbytes: int = 0
    counters: int = 0  # 32-bit words that a kernel finds at zero and leaves at zero


class Slot:
    def __init__(self, device: Device, size: Need) -> None:
        self.size = size
        self._arrays = device.xp.full(size.nbytes, 0xFF, "uint8"), device.xp.zeros(size.counters, "uint32")
        self.memory, self.counters = map(address_of, self._arrays)

    def holds(self, need: Need) -> bool:
        return need.nbytes <= self.size.nbytes and need.counters <= self.size.counters


class ScratchPool:
    """One device's slots. Calls on one stream run in order, so all operators share that stream's slot."""

    def __init__(self, device: Device) -> None:
        self.lock = threading.Lock()  # held from `take` to a call's last launch, so that calls do not interleave
        self._device = device
        self._eager: dict[Hashable, Slot] = {}
        self._spare: Slot | None = None

    def take(self, need: Need, stream: int, capture: "Capture | None") -> Slot:
        """Returns the slot for a call on `stream`. If the call is captured, its graph owns the slot."""
        if self._device.emulated:
            return Slot(self._device, need)
        key = stream_key(stream)
        if capture is None:
            self._spare = self._at_least(self._spare, need)
            slot = self._eager.get(key)
            if slot and not slot.holds(need):
                cast("Gpu", self._device).synchronize(stream)  # the outgrown slot is about to be freed
            slot = self._eager[key] = self._at_least(slot, need)
            return slot
        slot = capture.scratch.get((self, key))
        if slot is None:
            slot, self._spare = self._spare, None
        slot = capture.scratch[self, key] = self._at_least(slot, need)
        capture.kept.add(slot)
        return slot

    def _at_least(self, slot: Slot | None, need: Need) -> Slot:
        if slot and slot.holds(need):
            return slot
        size = Need(*map(max, slot.size, need)) if slot else need
        with cast("Gpu", self._device).aside():
            return Slot(self._device, size)


_pools: weakref.WeakValueDictionary[Device, ScratchPool] = weakref.WeakValueDictionary()


def pool_of(device: Device) -> ScratchPool:
    """The device's pool, which is freed with the last operator that holds it."""
    return _pools.setdefault(device, ScratchPool(device))
