"""The disk cache. Everything in it can be computed again, so users may delete it at any time."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from gsparse.core.errors import CacheError
from gsparse.core.files import write_atomically

# These entries could not be written or deleted on disk, so they hold for this process only. Each has its content,
# which is None if it was deleted, and the time of the attempt.
_unsaved: dict[Path, tuple[bytes | None, float]] = {}


class Cache:
    """A folder of the disk cache that maps keys to bytes. Threads and processes may share it.

    A key is any value whose `repr` identifies it in every process, such as a tuple of strings, numbers and frozen
    dataclasses. No method raises an error because the disk is full, read-only or damaged.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, key: object) -> bytes | None:
        """Return the content stored under `key`, or None if the entry is missing or fails its checksum."""
        path = self._path(key)
        if unsaved := _unsaved.get(path):
            return unsaved[0]
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return content if checksum == digest(path.name, content).encode() else None

    def put(self, key: object, content: bytes) -> None:
        """Store `content` under `key` atomically. If the disk refuses it, keep it in this process's memory."""
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, digest(path.name, content).encode() + b"\n" + content)
            _unsaved.pop(path, None)
        except OSError:
            _unsaved[path] = content, time.time()

    def delete(self, key: object) -> None:
        """Remove the entry for `key`, if there is one."""
        path = self._path(key)
        try:
            path.unlink(missing_ok=True)
            _unsaved.pop(path, None)
        except OSError:
            _unsaved[path] = None, 0

    def written_at(self, key: object) -> float:
        """Return when the entry for `key` was stored, in seconds since the epoch, or 0 if there is none."""
        path = self._path(key)
        with suppress(OSError):
            return _unsaved[path][1] if path in _unsaved else path.stat().st_mtime
        return 0

    def is_empty(self) -> bool:
        """Return whether the folder has no entries, which lets a caller skip computing a costly key."""
        folder = cache_root() / self.name
        return not any(folder.glob("[!.]*")) and all(path.parent != folder for path in list(_unsaved))

    def _path(self, key: object) -> Path:
        return cache_root() / self.name / digest(repr(key))


def digest(*parts: str | bytes) -> str:
    """Return a 128-bit hash of a sequence of strings or bytes, in hexadecimal."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


@cache
def source_digest(*roots: Path) -> str:
    """Return a hash of the names and contents of these source files, and of all source files in these folders.

    It does not depend on where they are installed. The files are read once in each process.
    """
    parts: list[str | bytes] = []
    for root in roots:
        for path in sorted(root.rglob("[!.]*.*")) if root.is_dir() else [root]:
            if "__pycache__" not in path.parts and path.suffix != ".pyc":
                parts += [str(path.relative_to(root)), path.read_bytes()]
    return digest(*parts)


def cache_root() -> Path:
    """Return the folder that GSPARSE_CACHE names, or else the user's cache folder. It may not exist yet."""
    given = os.path.expanduser(os.environ.get("GSPARSE_CACHE", ""))  # noqa: PTH111 (pathlib rejects an unknown ~name)
    return Path(given or platformdirs.user_cache_dir("gsparse")).absolute()


def cache_folder(name: str) -> Path:
    """Create and return a folder of the cache, for files that other programs must open by path."""
    folder = cache_root() / name
    with cache_errors():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def cache_errors() -> Iterator[None]:
    """Turn an OSError into a CacheError that says how to choose another folder."""
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        cause = f"the cache in {cache_root()} cannot be used: {error.strerror or error}"
        raise CacheError(f"{cause}; set GSPARSE_CACHE to another folder") from None
