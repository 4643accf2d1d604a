"""The vendor's libraries, in the calling shape of our own kernels. Importing this package needs no GPU."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from gsparse.core.errors import DeviceError, InputError, PlanError
from gsparse.matrices.csr import Csr
from gsparse.runtime.device import Contender, Layout

# The module and the function that yield each baseline's contenders.
_SOURCES = {
    "cusparse": ("cusparse", "csr_contenders"),
    "cusparse_default": ("cusparse", "default_contenders"),
    "cusparse_blocked_ell": ("cusparse", "blocked_ell_contenders"),
    "cublas": ("cublas", "dense_contenders"),
    "cusparselt": ("cusparselt", "two_four_contenders"),
    "torch_int4": ("torch_int4", "int4_contenders"),
}
BASELINES = tuple(_SOURCES)
QUANTISED_BASELINES = ("torch_int4",)  # they store the integers of a quantised matrix, and take no other


def contenders(baseline: str, matrix: Csr, columns: int, layout: Layout) -> Iterator[Contender]:
    """Every way in which `baseline` may multiply by `matrix`; none if it does not apply.

    `layout` is the one in which our own kernel is timed. A contender in the other layout says so in its name.
    Binding runs the product once, so it overwrites C. A contender and its copies may share scratch memory, so
    their calls must not overlap.
    """
    if baseline not in BASELINES:
        raise InputError(f"unknown baseline {baseline!r}; choose from {', '.join(BASELINES)}")
    if 0 in (*matrix.shape, columns):
        return iter(())
    return _generate(baseline, matrix, columns, layout)


def _generate(baseline: str, matrix: Csr, columns: int, layout: Layout) -> Iterator[Contender]:
    source, vendor_errors = (
        _imported(baseline, *_SOURCES[baseline]),
        _imported(baseline, "gsparse.runtime.vendor", "vendor_errors"),
    )
    with suppress(PlanError), vendor_errors(baseline):  # a library may refuse the matrix while converting it
        yield from source(matrix, columns, layout)


def _imported(baseline: str, module: str, name: str) -> Any:
    try:
        return getattr(import_module(module if "." in module else f"{__name__}.{module}"), name)
    except ImportError as error:
        extras = "gsparse[torch]" if error.name == "torch" else "gsparse[cuda13] or gsparse[cuda12]"
        raise DeviceError(f"{baseline} needs {error.name}; install {extras}") from error
