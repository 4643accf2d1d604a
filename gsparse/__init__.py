"""Generate, compile and tune a CUDA kernel for one given sparse matrix.

The names in `__all__` are the public interface. Every module below this one is private.
"""

# ruff: noqa: E402
from gsparse.interrupts import silence_in_commands

silence_in_commands()  # the imports below are most of a command's start-up

from gsparse.compiling import compile, load
from gsparse.errors import Error
from gsparse.kernels import strategies
from gsparse.matrices.reading import read
from gsparse.operator import Operator
from gsparse.sparse_products import prepare_spgemm, spgemm

__all__ = ["Error", "Operator", "compile", "load", "prepare_spgemm", "read", "spgemm", "strategies"]
__version__ = "0.1.0"
