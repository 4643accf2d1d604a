"""The `refine.*` keys. The server's key is not among them, so no dump of a config can show it."""

import math
from dataclasses import dataclass
from urllib.parse import urlsplit

from gsparse.core.errors import InputError
from gsparse.refine.secret import KEY_VARIABLE


@dataclass
class Settings:
    endpoint: str | None = None
    model: str | None = None
    rounds: int = 8
    tokens: int = 200_000  # of all prompts and replies
    seconds: float = 900
    reply_tokens: int = 8192
    reply_seconds: float = 300
    on_host: bool = False  # lets the emulator run a model's code

    @property
    def wanted(self) -> bool:
        return self != Settings()

    def check(self) -> None:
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
