"""Reads text in blocks, so that neither a long line nor a long stretch without data can exhaust memory or time."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TextIO

from gsparse.core.errors import InputError
from gsparse.matrices.limits import MAX_GAP_CHARACTERS, MAX_LINE_CHARACTERS

_BLOCK_CHARACTERS = 2**18
_LONGEST_NUMBER = 64
_FILLER = re.compile(r"(?:\s++|%.*+)*+")  # blank space and comments


@dataclass(frozen=True)
class Block:
    text: str
    first_line: int

    def has_data(self) -> bool:
        return not _FILLER.fullmatch(self.text)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number. It keeps its line break, if it has one."""
        return enumerate(io.StringIO(self.text), self.first_line)

    def after(self, line: int) -> "Block":
        skipped = line + 1 - self.first_line
        return Block("".join(self.text.split("\n", skipped)[skipped:]), line + 1)


def blocks(stream: IO[bytes], *, whole_lines: bool = True) -> Iterator[Block]:
    """The first block, and every later one that holds data. Each ends with a line, or else with a number.

    Comments may be in any 8-bit encoding. A replaced byte anywhere else is refused as no number.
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
