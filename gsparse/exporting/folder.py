"""The folder of an exported program. Nothing that was there before is ever replaced."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from gsparse.errors import InputError
from gsparse.matrices.reading import expanded


def vacant_folder(text: str) -> Path:
    """`make` and `make clean` would replace files too, so the folder must be new or empty."""
    if not text:
        raise InputError("the name of the folder to export to is empty")
    folder = expanded(text).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; export to a new one")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot export to {folder}: {nearest} is not a folder that can be written")
    return folder


def fill(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all the files, in order, or else leaves none."""
    try:
        with ExitStack() as undo:
            for name, content in files.items():
                path = folder / name
                for parent in reversed(path.parents):
                    if not parent.exists():
                        parent.mkdir()
                        undo.callback(parent.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    file.write(content)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None
