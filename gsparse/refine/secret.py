"""The server's key: out of the environment, and out of whatever the server says."""

import os
import re

from gsparse.core.errors import InputError

KEY_VARIABLE = "GSPARSE_API_KEY"
SHORTEST_SECRET = 6  # local servers take any key, and one such as x is part of every kernel

_key = ""


def withhold_key() -> None:
    """From now on no child process inherits it."""
    global _key
    _key = os.environ.pop(KEY_VARIABLE, _key).strip()


def key() -> str:
    withhold_key()
    if not all("!" <= character <= "~" for character in _key):  # the client's complaint would quote it
        raise InputError(f"{KEY_VARIABLE} holds a space, or a character that is not printable ASCII")
    return _key


def without_key(text: str) -> str:
    """Also where JSON or a URL has escaped some of its characters."""
    if len(_key) < SHORTEST_SECRET:
        return text
    spellings = (rf"(?:\\{{0,3}}{re.escape(each)}|(?i:\\{{1,2}}u00|%)(?i:{ord(each):x}))" for each in _key)
    return re.sub("".join(spellings), "[key]", text)
