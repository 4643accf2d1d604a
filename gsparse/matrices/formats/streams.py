"""Opens files, compressed or not, and turns a library's complaints about them into gsparse's."""

import bz2
import gzip
import io
import lzma
import tarfile
import textwrap
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gsparse.core.errors import InputError
from gsparse.matrices.limits import MAX_EXPANSION, MAX_XZ_EXPANSION, TEXT_ALLOWANCE_BYTES, check_expansion

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_READ_BYTES = 2**18


class _Metered(io.RawIOBase):
    """Counts the bytes that are read from a stream. If it unpacks a `source`, their number is limited."""

    def __init__(self, stream: Any, source: "_Metered | None" = None) -> None:
        self._factor = MAX_XZ_EXPANSION if isinstance(stream, lzma.LZMAFile) else MAX_EXPANSION
        self._stream, self._source, self.count = stream, source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(memoryview(buffer)[:_READ_BYTES])
        self.count += size
        if self._source:
            check_expansion(self.count, self._source.count, TEXT_ALLOWANCE_BYTES, self._factor)
        return size


@contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes. Its content tells the compression, since browsers unpack files and keep their names."""
    with path.open("rb") as file:
        start = file.peek()
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        try:
            if decompress:
                with decompress(packed := _Metered(file)) as stream:
                    yield io.BufferedReader(_Metered(stream, packed), _READ_BYTES)
            else:
                yield file
        except (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zlib.error) as error:
            raise InputError(f"the file is cut off or damaged ({summary(error)})") from error


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Wraps calls to another library's parser, which may raise anything on a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot be read as {format_name} ({summary(error)})") from error


def summary(error: BaseException) -> str:
    return textwrap.shorten(str(error), 160) or type(error).__name__


def quoted(text: str) -> str:
    """The start of a line or field, fit for a one-line message."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:40] + "...")
