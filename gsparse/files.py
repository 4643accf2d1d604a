"""The disposable cache's folders, and writes that a kill cannot leave half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from gsparse.errors import CacheError


def cache_root() -> Path:
    given = os.path.expanduser(os.environ.get("GSPARSE_CACHE", ""))  # noqa: PTH111 (pathlib's raises on a strange ~name)
    return Path(given or platformdirs.user_cache_dir("gsparse")).absolute()


def cache_folder(kind: str) -> Path:
    folder = cache_root() / kind
    with using_cache():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def using_cache() -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        cause = f"the cache in {cache_root()} cannot be used: {error.strerror or error}"
        raise CacheError(f"{cause}; set GSPARSE_CACHE to another folder") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` in one step if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # the draft's name would tell nobody anything
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):  # it may be gone, or its folder read-only
            draft.unlink()
