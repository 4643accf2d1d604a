"""The collection's tar archives. A member is only ever read as a stream, so no name in one reaches the disk."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from gsparse.core.errors import InputError
from gsparse.matrices.formats import harwell_boeing, matrix_market
from gsparse.matrices.formats.streams import decompressed

_EXTENSIONS = (*matrix_market.EXTENSIONS, *harwell_boeing.EXTENSIONS)


@contextmanager
def matrix_member(path: Path) -> Iterator[tuple[tarfile.TarInfo, IO[bytes]]]:
    """The archive's `Name/Name.mtx` or the like, or else its only matrix, and that member's bytes."""
    with decompressed(path) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            matrices = [member for member in archive if _is_matrix(member)]
        while stream.read(2**20):  # tarfile stops short of the checksum, which gzip tests at the very end
            pass
        candidates = [member for member in matrices if _is_named_as_its_folder(member)] or matrices
        if len(candidates) != 1:
            raise InputError(
                f"the archive must hold one main Matrix Market or Harwell-Boeing file, but holds {len(candidates)}"
            )
        with tarfile.open(path) as archive:  # the first pass has shown that it expands within the limit
            content = archive.extractfile(candidates[0])
            assert content is not None  # only links and special files have none
            yield candidates[0], content


def _is_matrix(member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name)
    is_hidden = name.name.startswith(".")  # macOS adds a ._Name.mtx for each Name.mtx
    return member.isfile() and name.suffix.lower()[1:] in _EXTENSIONS and not is_hidden


def _is_named_as_its_folder(member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name)
    return name.stem == name.parent.name
