"""The `refine.*` keys, and the server's key. That is not among them, so no dump of a config can show it."""

import math
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from gsparse.core.errors import InputError

KEY_VARIABLE = "GSPARSE_API_KEY"
SHORTEST_SECRET = 6  # Local servers take any key, and one as short as "x" is part of every kernel.

_key = ""


@dataclass
class Settings:
    """The server to ask, and the limits of one run."""

    endpoint: str | None = None
    model: str | None = None
    rounds: int = 8
    tokens: int = 200_000  # This covers all prompts and replies.
    seconds: float = 900
    reply_tokens: int = 8192
    reply_seconds: float = 300
    on_host: bool = False  # This lets the emulator run a model's code.

    @property
    def wanted(self) -> bool:
        return self != Settings()

    def check(self) -> None:
        """Raise InputError unless the settings are complete and valid."""
        if not self.endpoint or not self.model:
            raise InputError("refinement needs both refine.endpoint=URL and refine.model=NAME; neither has a default")
        # No message quotes the endpoint, which may hold a secret by mistake.
        if set(self.endpoint) & set("@?#"):
            raise InputError(f"refine.endpoint must hold no password and no query; put a key in {KEY_VARIABLE}")
        if not _is_web_address(self.endpoint):
            raise InputError("refine.endpoint must be a URL such as http://localhost:8000/v1")
        if self.endpoint.rstrip("/").endswith("/chat/completions"):
            raise InputError("refine.endpoint must end before /chat/completions, as http://localhost:8000/v1 does")
        for name in ("rounds", "tokens", "seconds", "reply_tokens", "reply_seconds"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"refine.{name} must be a positive number, not {getattr(self, name)}")


def _is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and text.isprintable()
    except ValueError:
        return False


def withhold_key() -> None:
    """Take the key out of the environment, so that no child process inherits it."""
    global _key
    _key = os.environ.pop(KEY_VARIABLE, _key).strip()


def read_key() -> str:
    """Return the server's key, or an empty string."""
    withhold_key()
    if not all("!" <= character <= "~" for character in _key):  # The client's own error would quote the key.
        raise InputError(f"{KEY_VARIABLE} holds a space, or a character that is not printable ASCII")
    return _key


def redact_key(text: str) -> str:
    """Return the text without the key, also where JSON or a URL has escaped some of its characters."""
    if len(_key) < SHORTEST_SECRET:
        return text
    spellings = (rf"(?:\\{{0,3}}{re.escape(each)}|(?i:\\{{1,2}}u00|%)(?i:{ord(each):x}))" for each in _key)
    return re.sub("".join(spellings), "[key]", text)
