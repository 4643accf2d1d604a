"""Reads files, compressed or not, in blocks of text, with limits so that no file can exhaust memory or time."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import textwrap
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from gsparse.core.errors import InputError
from gsparse.matrices.limits import (
    MAX_EXPANSION,
    MAX_GAP_CHARACTERS,
    MAX_LINE_CHARACTERS,
    MAX_XZ_EXPANSION,
    TEXT_ALLOWANCE_BYTES,
    check_expansion,
)

_BLOCK_CHARACTERS = 2**18
_LONGEST_NUMBER = 64
_FILLER = re.compile(r"(?:\s++|%.*+)*+")  # This matches blank space and comments.

_READ_BYTES = 2**18


@dataclass(frozen=True)
class Block:
    """A piece of a text file, and the number of its first line."""

    text: str
    first_line: int

    def has_data(self) -> bool:
        """Return whether the block holds more than blank space and comments."""
        return not _FILLER.fullmatch(self.text)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. A line keeps its line break, if it has one."""
        return enumerate(io.StringIO(self.text), self.first_line)

    def after(self, line: int) -> "Block":
        """Return the part of the block that follows the line with this number."""
        skipped = line + 1 - self.first_line
        return Block("".join(self.text.split("\n", skipped)[skipped:]), line + 1)


def blocks(stream: IO[bytes], *, whole_lines: bool = True) -> Iterator[Block]:
    """Yield the first block, and every later one that holds data. Each ends with a line, or else with a number.

    Comments may be in any 8-bit encoding. A byte that is not UTF-8 anywhere else is refused as not a number.
    """
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as file:
        line, gap, is_first = 1, 0, True
        while text := file.read(_BLOCK_CHARACTERS):
            last_line = line + text.count("\n")
            end = file.readline(MAX_LINE_CHARACTERS) if whole_lines else _rest_of_number(file)
            block = Block(text + end, line)
            gap = 0 if block.has_data() else gap + len(block.text)
            if is_first or not gap:
                yield block
            if len(end) == MAX_LINE_CHARACTERS and not end.endswith("\n"):
                raise InputError(f"line {last_line} is longer than the limit of {MAX_LINE_CHARACTERS} characters")
            if gap > MAX_GAP_CHARACTERS:
                raise InputError(
                    f"the blank space and comments up to line {last_line} "
                    f"are past the limit of {MAX_GAP_CHARACTERS} characters in a row"
                )
            line, is_first = last_line + end.endswith("\n"), False
    if is_first:
        raise InputError("the file is empty")


def _rest_of_number(file: TextIO) -> str:
    text = file.read(1)
    while text[-1:].isdigit() and len(text) < _LONGEST_NUMBER and (character := file.read(1)):
        text += character
    return text


_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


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
    """Yield a stream of the file's bytes. Its content tells the compression, as browsers unpack but do not rename."""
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
            raise InputError(f"the file is cut off or damaged ({summarise_error(error)})") from error


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Turn whatever another library's parser raises on a damaged file into an InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot be read as {format_name} ({summarise_error(error)})") from error


def summarise_error(error: BaseException) -> str:
    """Return an exception's message, shortened to one line."""
    return textwrap.shorten(str(error), 160) or type(error).__name__


def quote(text: str) -> str:
    """Return the start of a line or field in quotes, for an error message of one line."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:40] + "...")
