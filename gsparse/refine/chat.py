"""Asks an OpenAI-compatible server, through the official client."""

import asyncio
import importlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gsparse.core.errors import Error, InputError
from gsparse.refine.retrying import is_out_of_quota, is_transient, requested_wait
from gsparse.refine.secret import key, without_key
from gsparse.refine.settings import Settings

RETRIES = 2  # are made here, since the client's own ignore a long Retry-After and repeat a request without quota
FIRST_WAIT_SECONDS = 0.5  # doubles with each try, and applies if the server names no wait
CHARACTERS_PER_TOKEN = 2.5  # few, as in code
LONGEST_COMPLAINT = 300

Messages = list[dict[str, str]]


class Reply(NamedTuple):
    text: str
    cut_off: bool
    tokens: int  # with the prompt's


class NoReply(Error):
    def __init__(self, cause: str, lasting: bool = False, tokens: int | None = 0) -> None:
        super().__init__(cause)
        self.lasting = lasting  # Another round would not help.
        self.tokens = tokens  # It is None if the model may have worked, but the server gave no count.


class _Retryable(NoReply):
    """A failure that the same request may not meet again. `wait` is the seconds that the server asks for, or 0."""

    def __init__(self, cause: str, wait: float = 0, lasting: bool = False) -> None:
        super().__init__(cause, lasting)
        self.wait = wait


def tokens_in(*texts: str) -> int:
    """An estimate, for what the server has not counted."""
    return int(sum(map(len, texts)) / CHARACTERS_PER_TOKEN)


class Chat:
    def __init__(self, settings: Settings) -> None:
        settings.check()
        try:
            self._openai = importlib.import_module("openai")
        except ImportError:
            raise InputError("refinement needs the openai client: run `pip install 'gsparse[refine]'`") from None
        self._settings, self._key = settings, key()
        self._limit_name = "max_tokens"
        self._not_before = 0.0  # The last wait of one round must also hold for the first request of the next.

    def ask(self, messages: Messages, most_tokens: int, seconds: float, total_seconds: float | None = None) -> Reply:
        """`seconds` limits each request, even if its reply trickles in. `total_seconds` covers retries and waits."""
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
            return _reply_in(completion, messages)
        except TimeoutError:
            raise NoReply(f"the request timed out after {seconds:.3g} s", tokens=None) from None
        except self._openai.APIStatusError as error:
            raise _failure_of(error.status_code, error.response.text, error.response.headers) from None
        except self._openai.APIConnectionError as error:
            cause = f"cannot reach {self._settings.endpoint}: {_quoted(str(error.__cause__ or error))}"
            raise _Retryable(without_key(cause), lasting=True) from None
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
    cause = f"the server answered HTTP {status}: {_quoted(complaint)}"
    if is_out_of_quota(complaint):
        return NoReply(f"the account has no quota left: {cause}", lasting=True)
    if is_transient(status) and headers.get("x-should-retry") != "false":
        return _Retryable(cause, requested_wait(headers))
    return NoReply(cause, lasting=True)


def _late_failure(error: Any) -> NoReply:
    """A gateway that has already sent HTTP 200 reports an error in the body, often with the status that it means."""
    status = error.get("code") if isinstance(error, dict) else None
    if isinstance(status, int) and 400 <= status < 600:
        return _failure_of(status, str(error), {})
    cause = f"the server answered with an error: {_quoted(str(error))}"
    if is_out_of_quota(str(error)):
        return NoReply(f"the account has no quota left: {cause}", lasting=True)
    return NoReply(cause, tokens=None)


def _reply_in(completion: Any, messages: Messages) -> Reply:
    if error := getattr(completion, "error", None) or getattr(completion.choices[0], "error", None):
        raise _late_failure(error)
    choice = completion.choices[0]
    content, refusal = getattr(choice.message, "content", None) or "", getattr(choice.message, "refusal", None)
    if isinstance(content, list):  # in parts, of which some may be thoughts
        refusal = refusal or "".join(part["refusal"] for part in content if part["type"] == "refusal")
        content = "".join(part["text"] for part in content if part["type"] == "text")
    text = without_key(content.encode(errors="replace").decode())
    counted = getattr(completion.usage, "total_tokens", None)
    if not isinstance(counted, int) or counted <= 0:
        counted = tokens_in(text, *(message["content"] for message in messages))
    if refusal or choice.finish_reason == "refusal":
        raise NoReply(f"the model refused: {_quoted(str(refusal or text))}", tokens=counted)
    if choice.finish_reason == "content_filter":  # whatever text came before it is incomplete
        raise NoReply("the server's content filter withheld the reply (content_filter)", tokens=counted)
    if choice.message is None or choice.finish_reason == "error":
        raise NoReply("the server broke off the reply without naming a cause", tokens=counted)
    return Reply(text, choice.finish_reason == "length", counted)


def _quoted(complaint: str) -> str:
    return ascii(" ".join(without_key(complaint).split())[:LONGEST_COMPLAINT])


@contextmanager
def _openai_variables_hidden() -> Iterator[None]:
    """The client would send the account and the headers that they name, to a server that may be anyone's."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
