"""Device memory between guard bands. The host knows what must still be there after a call."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from gsparse.core.xp import Array, to_host
from gsparse.refine.plan import ALIGNMENT
from gsparse.refine.rejection import Rejection
from gsparse.runtime.device import Device, address_of

BAND = 2**18  # bytes
POISON = 0xFF  # NaN in every precision


class Role(Enum):
    KEPT = "a call must leave it as it was"
    WRITTEN = "a call may leave anything in it"


@dataclass
class _Buffer:
    whole: Array  # on the device, with its bands
    image: np.ndarray  # on the host: what was last put there
    role: Role


class Arena:
    def __init__(self, device: Device) -> None:
        self._xp = device.xp
        self._buffers: dict[str, _Buffer] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._buffers

    def __getitem__(self, name: str) -> Array:
        """Its bytes on the device."""
        return self._buffers[name].whole[BAND:-BAND]

    def put(self, name: str, content: np.ndarray, role: Role) -> Array:
        """Content of the same size as before goes to the same place."""
        band = np.full(BAND, POISON, np.uint8)
        image = np.concatenate([band, np.ascontiguousarray(content).ravel().view(np.uint8), band])
        old = self._buffers.get(name)
        whole = old.whole if old and len(old.whole) == len(image) else self._aligned(len(image))
        self._buffers[name] = _Buffer(whole, image, role)
        whole[...] = self._xp.asarray(image)
        return self[name]

    def written(self) -> list[str]:
        return [name for name, buffer in self._buffers.items() if buffer.role is Role.WRITTEN]

    def fill_bands(self, byte: int) -> None:
        """No one byte can show every stray write."""
        for buffer in self._buffers.values():
            for array in (buffer.whole, buffer.image):
                array[:BAND] = array[-BAND:] = byte

    def check(self) -> None:
        for name, buffer in self._buffers.items():
            changed = to_host(buffer.whole) != buffer.image
            before, inside, after = changed[:BAND], changed[BAND:-BAND], changed[-BAND:]
            if before.any():
                raise Rejection(f"a write out of bounds, {BAND - before.argmax()} bytes before the start of {name}")
            if after.any():
                raise Rejection(f"a write out of bounds, {after.argmax()} bytes past the end of {name}")
            if buffer.role is Role.KEPT and inside.any():
                raise Rejection(f"byte {inside.argmax()} of {name} has changed, but {Role.KEPT.value}")

    def place_of(self, pointer: int) -> str | None:
        for name in self._buffers:
            if 0 <= (offset := pointer - self.address(name)) <= len(self[name]):
                return f"{name} + {offset}"
        return None

    def address(self, name: str) -> int:
        return address_of(self._buffers[name].whole) + BAND

    def _aligned(self, nbytes: int) -> Array:
        room = self._xp.empty(nbytes + ALIGNMENT, np.uint8)
        return room[-address_of(room) % ALIGNMENT :][:nbytes]
