"""Keeps a kernel away from a user's data until it has given the right answer on a small input.

A pass is remembered in the disk cache, for that source, compiler and GPU model. A failure is not remembered.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import ml_dtypes
import numpy as np

from gsparse.core.cache import cache_root
from gsparse.core.errors import DeviceError, OutOfMemoryError, PlanError
from gsparse.core.precision import Precision
from gsparse.core.xp import Array, to_host
from gsparse.runtime import nvcc
from gsparse.runtime.compiler import build_key
from gsparse.runtime.device import Device

if TYPE_CHECKING:
    from gsparse.runtime.emulator import Emulator
    from gsparse.runtime.gpu import Gpu

ACCUMULATOR_ROUNDINGS = 64  # This is ample for the few hundred terms of a sum here.

_unsaved: set[Path] = set()  # These passes could not be written, so only this process knows of them.


class WrongKernelError(PlanError):
    """A kernel that failed its check."""


def has_passed(device: Device, source: str) -> bool:
    record = _record_of(device, source)
    return record in _unsaved or record.exists()


def ensure_checked(
    device: Device, sources: Sequence[str], plan: object, is_right: Callable[[int], bool], stream: int = 0
) -> None:
    """Raises WrongKernelError unless these kernels have passed before, or pass now.

    `is_right` runs them on a small input, on the private stream that it is given. `stream` is the caller's.
    """
    if all(has_passed(device, source) for source in sources):
        return
    if not device.emulated and cast("Gpu", device).capture_id(stream):
        raise DeviceError(
            "a new kernel cannot be checked while a CUDA graph is captured: "
            "first make an eager call with operands of the same width, strides and alignment"
        )
    refusal = f"gsparse will not run {plan} on {device.hardware.name}: on a small test input, a kernel of it"
    try:
        with _private_stream(device) as own:
            passed = is_right(own)
    except OutOfMemoryError:
        raise
    except DeviceError as fault:
        raise WrongKernelError(f"{refusal} failed: {fault}") from fault
    if not passed:
        raise WrongKernelError(f"{refusal} gave a wrong result")
    for record in (_record_of(device, source) for source in sources):
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        except OSError:
            _unsaved.add(record)


def log_fallback(error: WrongKernelError) -> None:
    """Results stay right, but the owner of the GPU should learn that it or its compiler is at fault."""
    logging.getLogger("gsparse").warning("%s; another kernel is tried in its place", error)


def sample_values(shape: tuple[int, ...], precision: Precision, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns seeded numbers in the storage type, and the same in float64. Each is too large to be lost unseen."""
    draws = np.random.default_rng(seed).uniform(-1, 1, shape)
    stored = precision.pack(draws + np.sign(draws) / 2)
    return stored, precision.unpack(stored).astype(np.float64)


def is_within_rounding(
    stored: Array, expected: np.ndarray, magnitude: np.ndarray, precision: Precision, rounded: np.ndarray | None = None
) -> bool:
    """Whether results are within rounding of the expected sums, whose terms' magnitudes add up to `magnitude`.

    `rounded` bounds the numbers that are rounded to the output's type, if those are not the sums alone.
    """
    bound = ACCUMULATOR_ROUNDINGS * float(np.finfo(precision.accumulator).eps) * magnitude
    bound = bound + 4 * precision.roundoff * abs(expected if rounded is None else rounded)
    bound += float(ml_dtypes.finfo(precision.dtype).smallest_subnormal)
    return bool((abs(precision.unpack(to_host(stored)) - expected) <= bound).all())


def _record_of(device: Device, source: str) -> Path:
    toolchain = cast("Emulator", device).toolchain if device.emulated else nvcc.toolchain(device.hardware.arch)
    key = f"{build_key(source, toolchain)} {device.hardware.name}"
    return cache_root() / "checks" / hashlib.sha256(key.encode()).hexdigest()[:32]


@contextmanager
def _private_stream(device: Device) -> Iterator[int]:
    if device.emulated:
        with device.active():
            yield 0
        return
    with cast("Gpu", device).side_stream():
        stream = device.xp.cuda.get_current_stream()
        yield stream.ptr
        device.xp.get_default_memory_pool().free_all_blocks(stream)  # No other stream could reuse these blocks.
