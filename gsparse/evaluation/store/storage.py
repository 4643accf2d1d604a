"""JSON, hashes of it, and atomic writes. Jobs that need nothing else of the store start without pandas."""

import gzip
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from gsparse.core.files import write_atomically


def as_json(content: object) -> str:
    return json.dumps(content, default=asdict, sort_keys=True)


def digest(content: object) -> str:
    """Return a hash of anything made of JSON's types and dataclasses. Stored row ids depend on it never changing."""
    return hashlib.sha256(as_json(content).encode()).hexdigest()[:16]


def write_text(path: Path, text: str) -> None:
    """Write a file atomically. A .gz file is compressed without a date, so the same text gives the same bytes."""
    content = text.encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def write_json(path: Path, content: object) -> None:
    write_text(path, as_json(content))
