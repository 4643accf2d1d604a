"""Finds the GPUs, and opens a device by its name."""

import functools
import importlib.util
import re
import warnings

from gsparse.core.errors import DeviceError, InputError
from gsparse.runtime.device import Device
from gsparse.runtime.emulator import Emulator

_EMULATOR = Emulator()


@functools.cache
def probe_gpus() -> tuple[int, str]:
    """Return the number of usable GPUs, and the reason if there are none."""
    if not (importlib.util.find_spec("cupy") and importlib.util.find_spec("cuda.bindings")):
        return 0, "CuPy is not installed: install gsparse[cuda13] or gsparse[cuda12]"
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        return 0, "no NVIDIA driver is installed"
    return (0, f"the driver reports {status.name}") if status else (driver.cuDeviceGetCount()[1], "")


def gpu_count() -> int:
    return probe_gpus()[0]


def open_device(name: str) -> Device:
    """Return the device called auto, cuda, cuda:N or emulator. Each is created once in a process."""
    if not isinstance(name, str) or not re.fullmatch(r"auto|emulator|cuda(:[0-9]+)?", name):
        raise InputError(f"unknown device {name!r}; choose auto, cuda, cuda:N or emulator")
    if name == "emulator":
        return _EMULATOR
    count, cause = probe_gpus()
    if count == 0 and name == "auto":
        return _fallback_emulator()
    if count == 0:
        raise DeviceError(f'no GPU was found ({cause}); device="emulator" runs without one')
    try:
        import cupy

        index = int(name.partition(":")[2] or cupy.cuda.runtime.getDevice())
        if index >= count:
            raise DeviceError(f"there is no {name}: the GPUs here are numbered 0 to {count - 1}")
        return _gpu(index)
    except (ImportError, RuntimeError) as error:
        raise DeviceError(_explain_cupy_error(error)) from error


def _explain_cupy_error(error: Exception) -> str:
    cause = " ".join(str(error).split())
    if "cudaErrorInsufficientDriver" in cause:
        return "the NVIDIA driver is too old for this CuPy: update it, or replace gsparse[cuda13] with gsparse[cuda12]"
    return f"CuPy cannot use the GPU: {cause}"


@functools.cache
def _fallback_emulator() -> Device:
    """Return the emulator, with one warning in each process that there is no GPU."""
    message = f"no GPU was found ({probe_gpus()[1]}), so gsparse emulates one: results are right, but slow and untimed"
    warnings.warn(message, stacklevel=4)
    return _EMULATOR


@functools.cache
def _gpu(index: int) -> Device:
    from gsparse.runtime.gpu import Gpu  # This import needs CuPy, which is optional.

    return Gpu(index)
