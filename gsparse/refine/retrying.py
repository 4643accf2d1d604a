"""Decides from a server's error whether asking again can help, and how long to wait first."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

# These arrive as HTTP 429 like a rate limit, but no wait lifts them.
_OUT_OF_QUOTA = re.compile(r"\b(insufficient_quota|billing_hard_limit_reached|billing_not_active)\b")


def is_out_of_quota(complaint: str) -> bool:
    return _OUT_OF_QUOTA.search(complaint) is not None


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def requested_wait(headers: Mapping[str, str]) -> float:
    """Returns the seconds that a response asks a client to wait, or 0 if it names no time in the future."""
    after = headers.get("retry-after", "")
    waits = (_number(headers.get("retry-after-ms", "")) / 1000, _number(after), _seconds_until(after, headers))
    return next((wait for wait in waits if wait > 0), 0)


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan


def _seconds_until(date: str, headers: Mapping[str, str]) -> float:
    """Counts from the response's own date if it has one, because the server's clock may differ from ours."""
    now = _timestamp(headers.get("date", ""))
    return _timestamp(date) - (time.time() if math.isnan(now) else now)


def _timestamp(date: str) -> float:
    with suppress(OverflowError, ValueError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return math.nan
