"""The experts that a model chose for each token of some texts, and their file."""

import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gsparse.core.errors import InputError
from gsparse.core.files import atomic_path

HELD_OUT_EVERY = 3


class Traces(NamedTuple):
    model: str
    chosen: np.ndarray  # bool, texts x tokens x layers x experts

    @property
    def for_fitting(self) -> np.ndarray:
        return np.delete(self.chosen, np.s_[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY], axis=0)

    @property
    def held_out(self) -> np.ndarray:
        return self.chosen[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]


def write(traces: Traces, path: Path) -> None:
    """Each expert's bits lie together, which compresses best."""
    bits = np.packbits(traces.chosen.transpose(2, 3, 0, 1), axis=-1)
    file = io.BytesIO()
    np.savez_compressed(file, model=traces.model, tokens=traces.chosen.shape[1], bits=np.ascontiguousarray(bits))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as draft:
        draft.write_bytes(file.getvalue())


def read(path: Path) -> Traces:
    try:
        with np.load(path) as file:
            chosen = np.unpackbits(file["bits"], axis=-1, count=int(file["tokens"])).view(bool)
            return Traces(str(file["model"]), np.ascontiguousarray(chosen.transpose(2, 3, 0, 1)))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path}: these are no routing traces") from None
