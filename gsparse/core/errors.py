"""The errors that gsparse raises on purpose. Each message is one line that names the cause."""


class Error(Exception):
    """The base of every error that gsparse raises on purpose."""


class InputError(Error, ValueError):
    """A file, matrix, array or setting that cannot be used as given."""


class PlanError(Error, ValueError):
    """A strategy or plan that cannot serve this matrix, precision or GPU."""


class DownloadError(Error):
    """A matrix that could not be fetched."""


class CompileError(Error):
    """A compiler that is missing, or that refused a kernel."""


class CacheError(Error, OSError):
    """A cache folder that is full or cannot be written."""


class DeviceError(Error):
    """A device that is missing, out of memory, or that reported a fault in a kernel."""


class OutOfMemoryError(DeviceError):
    """An allocation that failed. Unlike a fault in a kernel, it leaves the device usable."""
