"""The fetch stage: reads, downloads or generates a matrix once, into a file that later stages open quickly."""

from pathlib import Path

import numpy as np

from gsparse.core.errors import Error, InputError
from gsparse.core.files import atomic_path
from gsparse.core.precision import Precision
from gsparse.matrices.csr import Csr
from gsparse.matrices.sources import Source, load


def fetch(source: Source, path: Path) -> None:
    """Stores the pattern alone, as suites are measured with random values; or else why it cannot be had."""
    with atomic_path(path) as draft, draft.open("wb") as file:
        try:
            matrix = load(source)
        except Error as error:
            print(error)
            np.savez(file, failure=str(error))
        else:
            np.savez(file, shape=matrix.shape, indptr=matrix.indptr, indices=matrix.indices)


def failure_in(path: Path) -> str:
    with np.load(path) as arrays:
        return str(arrays.get("failure", ""))


def read_pattern(path: Path, precision: Precision) -> Csr:
    """The matrix with every value one."""
    if failure := failure_in(path):
        raise InputError(failure)
    with np.load(path) as arrays:
        rows, cols = arrays["shape"].tolist()
        indptr, indices = arrays["indptr"].astype(np.int64), arrays["indices"].astype(np.int32, copy=False)
    return Csr((rows, cols), indptr, indices, precision.pack(np.ones(len(indices), np.float32)), precision)
