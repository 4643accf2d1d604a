import pytest

from gsparse.runtime.memory import ScratchPool


@pytest.fixture(autouse=True)
def counters_of_calls(monkeypatch):
    """On a GPU all families share the counters, and a tile kernel takes any word that is left there for a sum.

    The emulator gives each call fresh ones, which would hide such a word.
    """
    taken, take = [], ScratchPool.take

    def recording(pool, *arguments):
        slot = take(pool, *arguments)
        if pool._device.emulated:
            taken.append(slot._arrays[1])
        return slot

    monkeypatch.setattr(ScratchPool, "take", recording)
    yield taken
    assert not any(counters.any() for counters in taken), "a kernel did not leave its counters at zero"
