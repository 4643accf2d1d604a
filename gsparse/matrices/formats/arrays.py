"""Binary files of arrays: NumPy's .npy and .npz, MATLAB's .mat, and .safetensors. Pickled arrays are refused."""

import difflib
import struct
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import scipy.io
import scipy.sparse
from scipy.sparse import csr_array

from gsparse.core.errors import InputError
from gsparse.matrices import convert
from gsparse.matrices.formats import loadmat
from gsparse.matrices.formats.checkpoints import Checkpoint
from gsparse.matrices.formats.text import parsing
from gsparse.matrices.limits import ARRAY_ALLOWANCE_BYTES, check_declared_size, check_expansion

_NAMES_LISTED = 5
_MAT_HEADER_BYTES = 128
_MAT_COMPRESSED = 15  # An element of this type holds a deflated variable.


def read_npy(path: Path) -> csr_array:
    with parsing("a NumPy .npy file"):
        array = np.lib.format.open_memmap(path, "r")  # A header that claims too much fails without allocating.
    return _from_matrix(array)


def read_npz(path: Path, name: str | None) -> csr_array:
    """Read a file from `scipy.sparse.save_npz`, a dense array, or CSR arrays called `<name>_indptr` and so on."""
    with parsing("a NumPy .npz file"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        members = cast(zipfile.ZipFile, arrays.zip).infolist()
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise InputError("its arrays are compressed by another method than deflate, which NumPy uses")
        check_expansion(sum(member.file_size for member in members), path.stat().st_size, ARRAY_ALLOWANCE_BYTES)
        if name is None and ("format" in arrays or "indptr" in arrays):
            return _from_parts(arrays, "")
        sparse = [key.removesuffix("_indptr") for key in arrays if key.endswith("_indptr")]
        dense = [key for key in arrays if key.rpartition("_")[0] not in sparse]
        name = _choose(name, sparse + dense)
        return _from_parts(arrays, f"{name}_") if name in sparse else _from_matrix(arrays[name])


def read_mat(path: Path, name: str | None) -> csr_array:
    """Read the collection's `Problem.A`, or a variable: by default the only sparse one, or else the only one."""
    with parsing("a MATLAB file"), path.open("rb") as file:
        version, _ = scipy.io.matlab.matfile_version(file)
        if version == 2:
            raise InputError("MATLAB 7.3 files are not supported; save it with -v7, or use its Matrix Market form")
        if version == 1:
            check_expansion(_inflated_bytes(file), path.stat().st_size, ARRAY_ALLOWANCE_BYTES)
        variables = loadmat.load_variables(path)
        if name is None and "Problem" in variables:
            return _from_problem(variables["Problem"][0, 0])
    sparse = [key for key, value in variables.items() if scipy.sparse.issparse(value)]
    return _from_matrix(variables[_choose(name, sparse if sparse and name is None else variables)])


def read_safetensors(path: Path, name: str | None) -> csr_array:
    """Read a plain tensor, or a weight that a sparse or quantised checkpoint stores as several tensors."""
    with parsing("a safetensors file"):
        checkpoint = Checkpoint(path)
        kind = checkpoint.metadata.get("format")
        if kind == "gsparse.operator":  # Its only 2-D tensor is a bitmap or scales, not the matrix.
            raise InputError("this is a saved operator, which gsparse.load opens")
        if kind == "gsparse.model" and (name is None or name.endswith((".bitmap", ".scales"))):
            raise InputError("this is a saved model, which gsparse.torch.load opens")
        if name is None:
            array = checkpoint.weight(_choose(None, checkpoint.matrices()))
        else:
            array = checkpoint.weight(_choose(checkpoint.resolve_name(name), checkpoint.names))
    return _from_matrix(array)


def _inflated_bytes(file: IO[bytes]) -> int:
    """Return the size that the compressed variables of a MATLAB 5 file declare."""
    file.seek(0)
    tag = struct.Struct("<2I" if file.read(_MAT_HEADER_BYTES).endswith(b"IM") else ">2I")  # It is a type and a size.
    total = 0
    while start := file.read(tag.size):
        kind, size = tag.unpack(start)
        end = file.tell() + size
        if kind == _MAT_COMPRESSED:
            total += tag.unpack(zlib.decompressobj().decompress(file.read(min(size, 4096)), tag.size))[1]
        file.seek(end)
    return total


def _choose(name: str | None, names: Collection[str]) -> str:
    """Return `name`, or the only name if none was given. Otherwise raise an InputError that lists some of `names`."""
    if not names:
        raise InputError("the file holds no matrix")
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    nearest = difflib.get_close_matches(name, names, _NAMES_LISTED, 0) if name else list(names)[:_NAMES_LISTED]
    listed = ", ".join(map(repr, nearest)) + (", ..." if len(names) > len(nearest) else "")
    if name is None:
        raise InputError(f"the file holds {len(names)} arrays ({listed}); choose one with FILE:NAME or tensor=NAME")
    raise InputError(f"the file holds no {name!r}, but {listed}")


def _from_matrix(matrix: Any) -> csr_array:
    check_declared_size(matrix.shape)
    if scipy.sparse.issparse(matrix):
        return convert.from_sparse(matrix)
    precision = convert.precision_holding(matrix.dtype)
    if matrix.size == 0:  # A few bytes may claim many rows, whose offsets need not be counted.
        return csr_array(matrix.shape, dtype=precision.dtype)
    csr = convert.to_csr(matrix, precision)
    return csr_array((csr.values, csr.indices, csr.indptr.astype(np.int32)), shape=csr.shape)


def _from_parts(arrays: Mapping[str, np.ndarray], prefix: str) -> csr_array:
    def part(name: str) -> np.ndarray:
        if prefix + name not in arrays:
            raise InputError(f"the sparse matrix lacks its array {prefix + name!r}")
        return arrays[prefix + name]

    shape = tuple(int(side) for side in part("shape"))
    check_declared_size(shape)
    layout = part("format").astype(str).item() if prefix + "format" in arrays else "csr"
    if layout in ("csr", "csc", "bsr"):
        return convert.from_compressed(shape, part("indptr"), part("indices"), part("data"), by_column=layout == "csc")
    if layout == "coo":
        rows, cols = part("coords") if prefix + "coords" in arrays else (part("row"), part("col"))
        return convert.from_entries(shape, rows, cols, part("data"))
    if layout == "dia":
        return convert.from_sparse(scipy.sparse.dia_array((part("data"), part("offsets")), shape=shape))
    raise InputError(f"unknown sparse format {layout!r}")


def _from_problem(problem: Any) -> csr_array:
    if "Zeros" not in problem.dtype.names:
        return _from_matrix(problem["A"])
    # MATLAB drops explicit zeros, so the collection stores their positions apart.
    entries, zeros = (_from_matrix(problem[name]).tocoo() for name in ("A", "Zeros"))
    rows, cols = np.hstack([entries.coords, zeros.coords])
    return convert.from_entries(entries.shape, rows, cols, np.concatenate([entries.data, np.zeros(zeros.nnz)]))
