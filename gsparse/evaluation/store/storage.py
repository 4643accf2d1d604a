"""Names for files that follow from their content, and writes that leave a file whole or untouched."""

import gzip
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from gsparse.core.files import atomic_path


def as_json(content: object) -> str:
    return json.dumps(content, default=asdict, sort_keys=True)


def digest(content: object) -> str:
    """Names anything made of JSON's types and dataclasses."""
    return hashlib.sha256(as_json(content).encode()).hexdigest()[:16]


def write_text(path: Path, text: str) -> None:
    """Compressed if the name ends in .gz, and then without a date, so that the same text gives the same bytes."""
    content = text.encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as draft:
        draft.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def write_json(path: Path, content: object) -> None:
    write_text(path, as_json(content))
