"""Calls of the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from gsparse.core.errors import DeviceError


def checked(result: tuple) -> Any:
    """Returns the first value that a driver call gave after its status."""
    if result[0]:
        raise DeviceError(f"the GPU driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait while a graph is being captured, which would otherwise spoil the graph."""
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
