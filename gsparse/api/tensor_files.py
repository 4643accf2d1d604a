"""What saved operators and saved models share: a safetensors file that has a kind, a version and a checksum."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from gsparse.core.errors import InputError, PlanError
from gsparse.core.files import atomic_path
from gsparse.matrices.formats.text import summarise_error
from gsparse.matrices.reading import check_file_path, format_path


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A name for safetensors to write to, which then replaces `path` in one step.

    As with `open`, a link is followed, and an existing file keeps its permissions.
    """
    target = Path(os.path.realpath(check_file_path(path)))
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        with atomic_path(target) as draft:
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            draft.chmod(mode)  # safetensors leaves its files readable by their owner alone
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{format_path(path)}: cannot be written: {getattr(error, 'strerror', None) or error}"
        ) from None


@contextmanager
def reading(path: str | os.PathLike[str], framework: str) -> Iterator[Any]:
    """The open file. Whatever goes wrong with its content becomes an InputError that names it."""
    source, name = check_file_path(path), format_path(path)
    try:
        source.open("rb").close()  # safetensors calls every file that it cannot open missing
        with safetensors.safe_open(source, framework) as file:
            yield file
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except PlanError as error:  # the file is whole, but this device cannot serve it
        raise PlanError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}") from None
    except KeyError as error:
        raise InputError(f"{name}: the file is damaged: it lacks {error}") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{name}: the file is damaged, or is not safetensors: {summarise_error(error)}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{name}: the file is damaged: {summarise_error(error)}") from None


def check_version(metadata: dict[str, str], newest: int) -> None:
    if int(metadata["version"]) > newest:
        raise InputError(f"it has format version {metadata['version']}, which needs a newer gsparse")
    if int(metadata["version"]) < 1:
        raise ValueError("the format version is out of range")


def checksum_of(metadata: dict[str, str], arrays: Iterable[tuple[str, np.ndarray]]) -> str:
    """It leaves out what a file is whole without, and depends on no order."""
    texts = ((key, text.encode()) for key, text in metadata.items() if key not in ("checksum", "code", "plan"))
    contents: Iterable[tuple[str, Any]] = chain(texts, ((name, array.ravel().view(np.uint8)) for name, array in arrays))
    return str(sum(zlib.crc32(content, zlib.crc32(name.encode())) for name, content in contents))


def check_checksum(metadata: dict[str, str], arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Comes last, since any other check names its cause better. A file need not have one."""
    if "checksum" in metadata and metadata["checksum"] != checksum_of(metadata, arrays):
        raise ValueError("its content does not match its checksum")
