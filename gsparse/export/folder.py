"""The folder of an exported program. No file of the user's is ever replaced or deleted."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gsparse.core.errors import InputError
from gsparse.core.files import abandoned_folders, expand_user, scratch_folder

_MANIFEST = "manifest"


def check_vacant(text: str) -> Path:
    """Return the folder of this name. It must be new or empty, since `make` and `make clean` replace files too."""
    if not text:
        raise InputError("the name of the folder to export to is empty")
    folder = expand_user(text).resolve()
    if folder.is_dir():
        for scratch in abandoned_folders(folder):
            _roll_back(folder, scratch)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _occupied_error(folder)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot export to {folder}: {nearest} is not a folder that can be written")
    return folder


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write all the files, or else leave none.

    A new folder appears whole. One that exists is filled file by file, since it may be a mount point or a shell's
    working folder.
    """
    try:
        if folder.exists():
            with _write_draft(folder, files) as draft:
                _move_in(draft, folder, files)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _write_draft(folder.parent, files) as draft:
                draft.rename(folder)  # This fails if anyone has put a file there meanwhile.
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None


@contextmanager
def _write_draft(parent: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    with scratch_folder(parent) as scratch:
        draft = scratch / "draft"
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        yield draft


def _move_in(draft: Path, folder: Path, files: Mapping[str, bytes]) -> None:
    """Move the draft's files into the folder. If this is killed, a manifest tells them from the user's own."""
    scratch = draft.parent
    if any(path != scratch for path in folder.iterdir()):
        raise _occupied_error(folder)
    (scratch / _MANIFEST).write_text("".join(f"{_manifest_line(name, content)}\n" for name, content in files.items()))
    try:
        for name in dict.fromkeys(Path(name).parts[0] for name in files):
            (draft / name).rename(folder / name)
    except BaseException:
        _roll_back(folder, scratch)
        raise


def _roll_back(folder: Path, scratch: Path) -> None:
    """Delete the files of an unfinished export, unless someone has changed them or added others."""
    with suppress(OSError):  # Without a manifest, nothing was moved.
        manifest, moved = (scratch / _MANIFEST).read_text().splitlines(), []
        names = {entry.partition(" ")[2] for entry in manifest}
        for path in (path for path in folder.rglob("*") if not path.is_relative_to(scratch)):
            name = str(path.relative_to(folder))
            if name in names:
                is_exported = _manifest_line(name, path.read_bytes()) in manifest
            else:
                is_exported = any(other.startswith(f"{name}/") for other in names)
            if path.is_symlink() or not is_exported:
                return
            moved.append(path)
        for path in sorted(moved, reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()


def _manifest_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name}"


def _occupied_error(folder: Path) -> InputError:
    return InputError(f"{folder} exists and is not an empty folder; export to a new one")
