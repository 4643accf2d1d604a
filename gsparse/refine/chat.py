"""Asks an OpenAI-compatible server through the official client, and retries where that can help.

The server's key is not among the settings, so no dump of a config can show it.
"""

import asyncio
import importlib
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gsparse.core.errors import Error, InputError

KEY_VARIABLE = "GSPARSE_API_KEY"
SHORTEST_SECRET = 6  # Local servers take any key, and one as short as "x" is part of every kernel.
RETRIES = 2  # The client's own retries ignore a long Retry-After, and repeat a request that has no quota.
FIRST_WAIT_SECONDS = 0.5  # This applies if the server names no wait, and doubles with each try.
CHARACTERS_PER_TOKEN = 2.5  # Code has fewer than prose.
LONGEST_COMPLAINT = 300
# These errors arrive as HTTP 429 like a rate limit, but no wait lifts them.
_OUT_OF_QUOTA = re.compile(r"\b(insufficient_quota|billing_hard_limit_reached|billing_not_active)\b")

Messages = list[dict[str, str]]

_key = ""


@dataclass
class Settings:
    """The `refine.*` keys: the server to ask, and the limits of one run."""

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


class Reply(NamedTuple):
    text: str
    cut_off: bool
    tokens: int  # The prompt's tokens are included.


class NoReply(Error):
    """A request that gave no reply."""

    def __init__(self, cause: str, lasting: bool = False, tokens: int | None = 0) -> None:
        super().__init__(cause)
        self.lasting = lasting  # Another round would not help.
        self.tokens = tokens  # It is None if the model may have worked, but the server gave no count.


class _Retryable(NoReply):
    """A failure that the same request may not meet again. `wait` is the seconds that the server asks for, or 0."""

    def __init__(self, cause: str, wait: float = 0, lasting: bool = False) -> None:
        super().__init__(cause, lasting)
        self.wait = wait


def estimate_tokens(*texts: str) -> int:
    """Return an estimate of the tokens in texts that the server has not counted."""
    return int(sum(map(len, texts)) / CHARACTERS_PER_TOKEN)


class Chat:
    """A connection to the server that the settings name."""

    def __init__(self, settings: Settings) -> None:
        settings.check()
        try:
            self._openai = importlib.import_module("openai")
        except ImportError:
            raise InputError("refinement needs the openai client: run `pip install 'gsparse[refine]'`") from None
        self._settings, self._key = settings, read_key()
        self._limit_name = "max_tokens"
        self._not_before = 0.0  # The last wait of one round must also hold for the first request of the next.

    def ask(self, messages: Messages, most_tokens: int, seconds: float, total_seconds: float | None = None) -> Reply:
        """Return the model's reply, or raise NoReply.

        `seconds` limits each request, even if its reply trickles in. `total_seconds` covers retries and waits.
        """
        deadline = time.monotonic() + (seconds if total_seconds is None else total_seconds)
        for attempt in range(RETRIES + 1):
            time.sleep(max(self._not_before - time.monotonic(), 0))
            try:
                return self._ask_once(messages, most_tokens, min(seconds, max(deadline - time.monotonic(), 0)))
            except _Retryable as error:
                failure = error
            wait, left = failure.wait or FIRST_WAIT_SECONDS * 2**attempt, max(deadline - time.monotonic(), 0)
            if wait >= left:
                cause = f"{failure}; the next try is due in {wait:,.0f} s, and refine.seconds leaves only {left:,.0f}"
                raise NoReply(cause, lasting=True)
            self._not_before = time.monotonic() + wait
        raise failure

    def _ask_once(self, messages: Messages, most_tokens: int, seconds: float) -> Reply:
        try:
            completion = asyncio.run(asyncio.wait_for(self._complete(messages, most_tokens), seconds))
            return _parse_reply(completion, messages)
        except TimeoutError:
            raise NoReply(f"the request timed out after {seconds:.3g} s", tokens=None) from None
        except self._openai.APIStatusError as error:
            raise _failure_of(error.status_code, error.response.text, error.response.headers) from None
        except self._openai.APIConnectionError as error:
            cause = f"cannot reach {self._settings.endpoint}: {_quote(str(error.__cause__ or error))}"
            raise _Retryable(redact_key(cause), lasting=True) from None
        except (self._openai.OpenAIError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise NoReply("the server's answer is no chat completion", tokens=None) from None

    async def _complete(self, messages: Messages, most_tokens: int) -> Any:
        async with self._client() as client:

            def request() -> Any:
                limit = {self._limit_name: most_tokens}
                return client.chat.completions.create(model=self._settings.model, messages=messages, **limit)

            try:
                return await request()
            except self._openai.BadRequestError as error:
                # Some servers refuse the limit's old name, and others ignore its new one.
                if self._limit_name != "max_tokens" or "max_completion_tokens" not in error.response.text:
                    raise
                self._limit_name = "max_completion_tokens"
                return await request()

    def _client(self) -> Any:
        is_local = urlsplit(self._settings.endpoint).hostname in ("localhost", "127.0.0.1", "::1")
        # Neither a redirect nor, for a local server, a proxy may take the prompt elsewhere.
        http = self._openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=not is_local)
        with _openai_variables_hidden():
            return self._openai.AsyncOpenAI(
                base_url=self._settings.endpoint,
                api_key=self._key or "none",
                timeout=None,
                max_retries=0,
                http_client=http,
            )


def _failure_of(status: int, complaint: str, headers: Mapping[str, str]) -> NoReply:
    cause = f"the server answered HTTP {status}: {_quote(complaint)}"
    if _OUT_OF_QUOTA.search(complaint):
        return NoReply(f"the account has no quota left: {cause}", lasting=True)
    if (status in (408, 409, 429) or status >= 500) and headers.get("x-should-retry") != "false":
        return _Retryable(cause, requested_wait(headers))
    return NoReply(cause, lasting=True)


def _late_failure(error: Any) -> NoReply:
    """Return the failure that a gateway reports in the body after HTTP 200, often with the status that it means."""
    status = error.get("code") if isinstance(error, dict) else None
    if isinstance(status, int) and 400 <= status < 600:
        return _failure_of(status, str(error), {})
    cause = f"the server answered with an error: {_quote(str(error))}"
    if _OUT_OF_QUOTA.search(str(error)):
        return NoReply(f"the account has no quota left: {cause}", lasting=True)
    return NoReply(cause, tokens=None)


def _parse_reply(completion: Any, messages: Messages) -> Reply:
    if error := getattr(completion, "error", None) or getattr(completion.choices[0], "error", None):
        raise _late_failure(error)
    choice = completion.choices[0]
    content, refusal = getattr(choice.message, "content", None) or "", getattr(choice.message, "refusal", None)
    if isinstance(content, list):  # Some of its parts may be thoughts.
        refusal = refusal or "".join(part["refusal"] for part in content if part["type"] == "refusal")
        content = "".join(part["text"] for part in content if part["type"] == "text")
    text = redact_key(content.encode(errors="replace").decode())
    counted = getattr(completion.usage, "total_tokens", None)
    if not isinstance(counted, int) or counted <= 0:
        counted = estimate_tokens(text, *(message["content"] for message in messages))
    if refusal or choice.finish_reason == "refusal":
        raise NoReply(f"the model refused: {_quote(str(refusal or text))}", tokens=counted)
    if choice.finish_reason == "content_filter":  # Any text that came before is incomplete.
        raise NoReply("the server's content filter withheld the reply (content_filter)", tokens=counted)
    if choice.message is None or choice.finish_reason == "error":
        raise NoReply("the server broke off the reply without naming a cause", tokens=counted)
    return Reply(text, choice.finish_reason == "length", counted)


def _quote(complaint: str) -> str:
    return ascii(" ".join(redact_key(complaint).split())[:LONGEST_COMPLAINT])


@contextmanager
def _openai_variables_hidden() -> Iterator[None]:
    """Hide the OPENAI_* variables, whose account and headers the client would send to anyone's server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def requested_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that a response asks a client to wait, or 0 if it names no time in the future."""
    after = headers.get("retry-after", "")
    now = _parse_date(headers.get("date", ""))  # The server's clock may differ from ours.
    until_date = _parse_date(after) - (time.time() if math.isnan(now) else now)
    waits = _parse_number(headers.get("retry-after-ms", "")) / 1000, _parse_number(after), until_date
    return next((wait for wait in waits if wait > 0), 0)


def _parse_number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan


def _parse_date(date: str) -> float:
    with suppress(OverflowError, ValueError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return math.nan
