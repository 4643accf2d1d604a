"""Helpers for calls of the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from gsparse.core.errors import DeviceError


def checked(result: tuple) -> Any:
    """Raise DeviceError if a driver call failed, and otherwise return the first value after its status."""
    if result[0]:
        raise DeviceError(f"the GPU driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate and wait during a graph capture, which would otherwise invalidate the capture."""
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
