"""A small file that expands to a huge one is refused after a bounded part of it has been read."""

import bz2
import gzip
import lzma
import tarfile
import tracemalloc
import zipfile
from functools import cache, partial

import numpy as np
import pytest
import scipy.io

from gsparse.core.errors import InputError
from gsparse.matrices.formats import arrays, text
from gsparse.matrices.reading import read
from tests.matrices.test_reading import MTX, RB, SMTX, assert_is_the_matrix

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": partial(lzma.compress, preset=0)}
MIB = 2**20
VAST = MTX.replace(b"2 3 3", b"2 3 2000000000")


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(text, "TEXT_ALLOWANCE_BYTES", 2 * MIB)
    monkeypatch.setattr(text, "MAX_GAP_CHARACTERS", 2 * MIB)
    monkeypatch.setattr(arrays, "ARRAY_ALLOWANCE_BYTES", MIB)


@cache
def mebibyte_of(filler, compression):
    return COMPRESSORS[compression](filler * (MIB // len(filler)))


def four_gibibytes(path, start, filler):
    """Build a file that expands greatly by joining compressed streams, which is quicker than compressing it."""
    compression = path.suffix[1:]
    path.write_bytes(COMPRESSORS[compression](start) + mebibyte_of(filler, compression) * 4096)
    return path


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "start", "filler", "cause"),
    [
        ("a.mtx", MTX, b" ", "line 6 is longer than the limit"),
        ("a.mtx", b"%", b"x", "line 1 is longer than the limit"),
        ("a.mtx", MTX, b"\n", "past the limit"),
        ("a.mtx", MTX[:46], b"% note\n", "past the limit"),
        ("a.mtx", MTX, b"1 1 1\n", "3 entries declared, more than"),
        ("a.mtx", VAST, b"1 1 1.0000000000000000000\n", "past the limit"),
        ("a.rb", RB, b" ", "longer than the limit"),
        ("a.rb", RB, b" 1 1\n", "after all that the header declares"),
        ("a.smtx", SMTX, b" ", "past the limit"),
        ("a.smtx", SMTX[:-1], b"1 ", "3 column indices expected, more than"),
    ],
)
def test_text(tmp_path, low_limits, compression, name, start, filler, cause):
    with pytest.raises(InputError, match=cause):
        read(four_gibibytes(tmp_path / f"{name}.{compression}", start, filler))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_archives(tmp_path, low_limits, compression, kind):
    member = tarfile.TarInfo("a/a.mtx")
    member.size, member.type = 2**32, kind
    with pytest.raises(InputError, match="expands past the limit"):
        read(four_gibibytes(tmp_path / f"a.tar.{compression}", member.tobuf(), b" "))


def test_the_real_limits_bound_the_memory(tmp_path):
    path = four_gibibytes(tmp_path / "a.mtx.gz", MTX, b"\n")
    tracemalloc.start()
    with pytest.raises(InputError, match="past the limit"):
        read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * MIB


def test_blank_space_is_limited_without_compression_too(tmp_path, low_limits):
    (tmp_path / "a.mtx").write_bytes(MTX + b"\n" * 3 * MIB)
    with pytest.raises(InputError, match="blank space and comments up to line"):
        read(tmp_path / "a.mtx")


def test_long_comments_below_the_limit_are_read(tmp_path):
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(MTX.replace(b"\n", b"\n" + b"% a label\n" * 50_000)))
    assert_is_the_matrix(read(tmp_path / "a.mtx.gz"))


def test_a_long_line_of_smtx_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 7)
    columns = list(range(0, 100_000, 997))
    (tmp_path / "a.smtx").write_text(f"1, 100000, {len(columns)}\n0 {len(columns)}\n{' '.join(map(str, columns))}")
    assert read(tmp_path / "a.smtx").indices.tolist() == columns


def test_compressed_arrays(tmp_path, low_limits):
    zeros = np.zeros((1024, 1024))
    np.savez_compressed(tmp_path / "a.npz", a=zeros)
    scipy.io.savemat(tmp_path / "a.mat", {"b": 1, "a": zeros}, do_compression=True)
    for name in "a.npz", "a.mat":
        with pytest.raises(InputError, match="expands past the limit"):
            read(tmp_path / name)


def test_an_npz_whose_expansion_zipfile_cannot_bound(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive, archive.open("a.npy", "w") as file:
        np.save(file, np.eye(2))
    with pytest.raises(InputError, match="another method than deflate"):
        read(tmp_path / "a.npz")
