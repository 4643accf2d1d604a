"""Reads the numbers on a line by a Fortran format such as (16I5) or (1P,4D20.12)."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from gsparse.core.errors import InputError
from gsparse.matrices.formats.streams import quoted

_DATA_COLUMNS, _CARD_COLUMNS = 72, 80  # the last columns of a punched card may hold its sequence number
_FORMAT = re.compile(
    r"\((?:(?P<scale>[+-]?\d{1,2})P,?)?(?P<repeat>[1-9]\d{0,5})?\(?(?:(?P<inner_scale>[+-]?\d{1,2})P,?)?"
    r"(?P<letter>[IFDG]|E[SN]?)(?P<width>[1-9]\d{0,2})(?:\.(?P<decimals>\d{1,3}))?(?:E\d)?\)?\)",
    re.ASCII,
)
# Fortran drops the letter before an exponent of three digits, and old programs wrote a blank for its plus sign.
_NUMBER = re.compile(
    r" *+(?P<mantissa>[+-]?(?:\d++\.?\d*+|\.\d++))(?:[EDQ](?P<exponent>[+ -]?\d{1,9})|(?P<bare>[+-]\d{3}))?"
    r"| *+(?P<special>[+-]?(?:INF|INFINITY|NAN))",
    re.IGNORECASE | re.ASCII,
)
_USUAL_TEXT = re.compile(r"[0-9 .+\-Ee]*+")


@dataclass(frozen=True)
class Format:
    text: str
    letter: str = ""  # it is empty if the format is not understood; blanks must then separate the numbers
    repeat: int = 0
    width: int = 0
    decimals: int = 0
    scale: int = 0

    @classmethod
    def parse(cls, text: str) -> "Format":
        if not (match := _FORMAT.fullmatch("".join(text.upper().split()))):
            return cls(text)
        repeat, decimals = int(match["repeat"] or 1), int(match["decimals"] or 0)
        scale = int(match["scale"] or match["inner_scale"] or 0)
        return cls(text, match["letter"], repeat, int(match["width"]), decimals, scale)

    def in_columns(self, text: str, most: int, line: int) -> list[float] | None:
        """The next `most` numbers, or a full line of them, if they stand in the format's columns. They may touch."""
        count, text = min(most, self.repeat), text.rstrip().upper().replace("D", "E")
        if not count:
            return None
        width = self.width
        if self.letter == "E" and len(text) == count * (width - 1) and re.search(r"E[+-]\d{2,}$|INF$|NAN$", text):
            width -= 1  # scipy.io.hb_write makes its fields one column narrower than it declares
        end = count * width
        is_numbered = len(text) <= _CARD_COLUMNS and not text[end : max(end + 1, _DATA_COLUMNS)].strip()
        if len(text) < end or (len(text) > end and not is_numbered):
            return None
        is_literal = self.letter == "I" or (text.count(".") == count and (not self.scale or text.count("E") == count))
        fields = [text[start : start + width] for start in range(0, end, width)]
        if is_literal and (numbers := _usual_numbers(text, fields)):
            return numbers
        matches = [_NUMBER.fullmatch(field) for field in fields]
        return [self._value(match, line) for match in matches if match] if all(matches) else None

    def between_blanks(self, text: str, line: int) -> list[float]:
        """The numbers of a line that ignores the format. They mean what they say."""
        fields = text.split()
        if numbers := _usual_numbers(text.rstrip(), fields):
            return numbers
        for field in fields:
            if not (match := _NUMBER.fullmatch(field)):
                raise InputError(f"line {line} holds {quoted(field)}, which is not a number in {quoted(self.text)}")
            numbers.append(_number(match, 0, line))
        return numbers

    def _value(self, match: re.Match[str], line: int) -> float:
        """Fortran implies the decimal point where there is none, and applies a scale factor where no exponent is."""
        if self.letter == "I" or match["special"]:
            return _number(match, 0, line)
        shift = 0 if "." in match["mantissa"] else self.decimals
        shift += 0 if match["exponent"] or match["bare"] else self.scale
        number = _number(match, -shift, line)
        if shift and number and self.letter != "F":  # only C's %g writes such a field, and it means no shift
            raise InputError(
                f"line {line} holds {quoted(match[0])}, which Fortran reads as {number:g} in {quoted(self.text)}; "
                "write it with a decimal point and an exponent"
            )
        return number


def _usual_numbers(text: str, fields: list[str]) -> list[float]:
    """The fields of a text, if Python reads them as Fortran does, which is several times faster. Otherwise none."""
    with suppress(ValueError):
        if _USUAL_TEXT.fullmatch(text) and math.isfinite(sum(numbers := list(map(float, fields)))):
            return numbers
    return []


def _number(match: re.Match[str], shift: int, line: int) -> float:
    mantissa, exponent, bare, special = match.groups()
    if special:
        return float(special)
    number = float(f"{mantissa}e{int(exponent or bare or 0) + shift}")
    if math.isinf(number):
        raise InputError(f"line {line} holds {quoted(match[0])}, which overflows fp64")
    return number
