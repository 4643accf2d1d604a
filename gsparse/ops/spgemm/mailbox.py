"""How kernels tell the host their tally: by writing to its memory, which costs less than a copy and a wait."""

import ctypes

import numpy as np

from gsparse.ops.spgemm.plan import MOST_BINS
from gsparse.runtime.device import Device, address_of

_WORDS = 3 + 2 * MOST_BINS  # of `struct Tally` in params.cuh, before its last
_PENDING = -1
_LOOKS = 400  # about a quarter of a millisecond; after that the driver waits, and reports any fault


class Mailbox:
    """A tally of zeros on the device, and room for its copy on the host. One product uses it at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tally = device.xp.zeros(_WORDS + 1, np.int64)
        if device.emulated:
            self._copy = np.empty(_WORDS, np.int64)
        else:
            self._copy = np.frombuffer(device.xp.cuda.alloc_pinned_memory(8 * _WORDS), np.int64, _WORDS)
            device.xp.cuda.get_current_stream().synchronize()  # products may come on any stream
        self.addresses = address_of(self._tally), address_of(self._copy)
        self._words = memoryview((ctypes.c_int64 * _WORDS).from_address(self.addresses[1])).cast("B").cast("q")
        self._blank = memoryview(np.full(_WORDS, _PENDING, np.int64).tobytes()).cast("q")
        self._words[:] = self._blank

    def receive(self, stream: int) -> list[int]:
        """Waits for the next copy. Its words arrive in no order."""
        for _ in range(_LOOKS):
            if _PENDING not in (words := self._words.tolist()):
                break
        else:
            self.settle(stream)
            words = self._words.tolist()
        self._words[:] = self._blank
        return words

    def settle(self, stream: int) -> None:
        """Waits until no kernel will write here."""
        if not self._device.emulated:
            self._device.synchronize(stream)
