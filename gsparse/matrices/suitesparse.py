"""Downloads the SuiteSparse collection's index and matrices into the cache."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from gsparse.core.cache import cache_folder
from gsparse.core.errors import DownloadError, InputError
from gsparse.core.files import scratch_folder
from gsparse.matrices import collection
from gsparse.matrices.collection import Member
from gsparse.matrices.formats import archive, matrix_market, text
from gsparse.matrices.formats.streams import summary

DEFAULT_MIRROR = "https://sparse.tamu.edu"
RETRY_WAITS_S = (1.0, 4.0, 15.0)
_TIMEOUT_S = 30
_LONGEST_LINE_BYTES = 128
_COMMENT_BYTES = 2**24

Install = Callable[[Path, Path], None]  # checks a download, and writes the file to keep


def mirror_url(mirror: str | None = None) -> str:
    return (mirror or os.environ.get("GSPARSE_SUITESPARSE_URL") or DEFAULT_MIRROR).rstrip("/")


def index(mirror: str | None = None) -> list[Member]:
    path = _cached("ssstats.csv", f"{mirror_url(mirror)}/files/ssstats.csv", _install_index)
    try:
        return _read_index(path)
    except InputError as error:
        raise InputError(f"{path}: {error}; delete it to fetch it again") from None


def select(criteria: Mapping[str, Any], mirror: str | None = None) -> list[Member]:
    """The members that pass a filter: see `collection.select`."""
    return collection.select(index(mirror), criteria)


def fetch(full_name: str, mirror: str | None = None) -> Path:
    """The Matrix Market file of `Group/Name`, downloaded unless the cache has it."""
    check_name(full_name)
    member = collection.member_named(index(mirror), full_name)
    if member.refusal:
        raise InputError(f"{full_name}: {member.refusal}")
    url = f"{mirror_url(mirror)}/MM/{full_name}.tar.gz"
    return _cached(f"{full_name}.mtx", url, partial(_install_matrix, member))


def check_name(full_name: str) -> None:
    if not isinstance(full_name, str) or not collection.FULL_NAME.fullmatch(full_name):
        raise InputError(f"a SuiteSparse matrix is named Group/Name, such as HB/494_bus, not {full_name!r}")


def _cached(name: str, url: str, install: Install) -> Path:
    try:
        path = cache_folder("suitesparse") / name
        if not _is_whole(path):
            path.parent.mkdir(exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not _is_whole(path):  # another process may have fetched it while this one waited
                    _download_with_retries(url, path, install)
    except OSError as error:
        raise DownloadError(f"cannot store {url} in the cache: {error}") from error
    return path


def _is_whole(path: Path) -> bool:
    """A file without a seal was put there by hand, and is taken on trust."""
    return path.exists() and (not _seal_of(path).exists() or _seal_of(path).read_bytes() == _digest(path))


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _download_with_retries(url: str, path: Path, install: Install) -> None:
    import requests

    for attempt, wait_s in enumerate((*RETRY_WAITS_S, None), 1):
        try:
            with scratch_folder(cache_folder("suitesparse")) as scratch:
                download, draft = scratch / "download", scratch / "draft"
                _download(url, download)
                install(download, draft)
                _seal_of(path).write_bytes(_digest(draft))
                draft.replace(path)
            return
        except (requests.RequestException, InputError) as error:
            if wait_s is None or not _may_pass(error):
                tries = f" in {attempt} attempts" if attempt > 1 else ""
                raise DownloadError(f"cannot fetch {url}{tries}: {summary(error)}") from error
            time.sleep(wait_s)


def _download(url: str, path: Path) -> None:
    import requests

    with requests.get(url, stream=True, timeout=_TIMEOUT_S) as response, path.open("wb") as file:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        total, label = int(length) if length.isdecimal() else None, url.rpartition("/")[2]
        with tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=None) as progress:
            for piece in response.iter_content(2**20):
                progress.update(file.write(piece))


def _may_pass(error: Exception) -> bool:
    """Whether another attempt could succeed: a busy server, a lost connection or a damaged transfer."""
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    is_malformed_url = isinstance(error, requests.RequestException) and isinstance(error, ValueError)
    return not is_malformed_url


def _read_index(path: Path) -> list[Member]:
    return collection.parse_index(path.read_text(encoding="utf-8-sig", errors="replace"))


def _install_index(download: Path, draft: Path) -> None:
    _read_index(download)
    download.replace(draft)


def _install_matrix(member: Member, download: Path, draft: Path) -> None:
    """The index has no checksums, so the matrix is read once and compared with it."""
    with archive.matrix_member(download) as (packed, content), draft.open("wb") as file:
        if packed.size > _COMMENT_BYTES + _LONGEST_LINE_BYTES * member.entries:
            raise DownloadError(f"{member.full_name}: {packed.size} bytes are too many for {member.entries} entries")
        shutil.copyfileobj(content, file)
    with draft.open("rb") as file:
        matrix = matrix_market.parse(text.blocks(file))
    if matrix.shape != (member.rows, member.cols) or not member.nnz <= matrix.nnz <= member.entries:
        raise DownloadError(
            f"{member.full_name}: the download is {matrix.shape[0]} x {matrix.shape[1]} with {matrix.nnz} entries, "
            f"but the index says {member.rows} x {member.cols} with {member.entries}"
        )
