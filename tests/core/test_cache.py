"""The disk cache returns what was stored or nothing, whatever happens to the disk."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from gsparse.core.cache import Cache, digest, source_digest

CACHE = Cache("things")
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GSPARSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "things"


@pytest.mark.parametrize("content", [b"", b"\n", b"two\nlines\xff"])
def test_an_entry_lasts_until_it_is_deleted(content):
    assert (CACHE.get(("a", 1)), CACHE.written_at(("a", 1)), CACHE.is_empty()) == (None, 0, True)
    CACHE.put(("a", 1), content)
    assert Cache("things").get(("a", 1)) == content
    assert CACHE.written_at(("a", 1)) > 0
    assert not CACHE.is_empty()
    assert CACHE.get(("a", "1")) is None
    assert Cache("others").get(("a", 1)) is None
    CACHE.delete(("a", 1))
    assert (CACHE.get(("a", 1)), CACHE.is_empty()) == (None, True)


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: whole[:-1], lambda whole: whole[:-1] + b"?"])
def test_a_damaged_entry_is_missing(folder, damage):
    CACHE.put("a", b"content")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert CACHE.get("a") is None


def test_an_entry_under_the_name_of_another_is_missing(folder):
    CACHE.put("a", b"first")
    CACHE.put("b", b"second")
    shutil.copy(*folder.iterdir())
    assert (CACHE.get("a"), CACHE.get("b")) in [(b"first", None), (None, b"second")]


def test_a_full_disk_keeps_the_entry_in_memory_until_a_write_succeeds(folder):
    CACHE.put("a", b"old")
    with mock.patch.object(Path, "write_bytes", side_effect=FULL):
        CACHE.put("a", b"new")
    assert CACHE.get("a") == b"new"
    assert len(list(folder.iterdir())) == 1
    CACHE.put("a", b"newest")
    assert CACHE.get("a") == b"newest"


def test_a_cache_that_is_no_folder_serves_from_memory(folder):
    folder.parent.touch()
    CACHE.put("a", b"content")
    assert (CACHE.get("a"), CACHE.is_empty()) == (b"content", False)
    CACHE.delete("a")
    assert CACHE.get("a") is None


def test_an_entry_that_cannot_be_deleted_is_hidden():
    CACHE.put("a", b"wrong")
    with mock.patch.object(Path, "unlink", side_effect=OSError(errno.EROFS, "Read-only file system")):
        CACHE.delete("a")
    assert CACHE.get("a") is None


def test_a_reader_sees_only_whole_entries_while_others_write():
    contents = [bytes([number]) * 2**16 for number in range(4)]

    def write_and_read(content):
        CACHE.put("a", content)
        return CACHE.get("a")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)


def test_a_digest_depends_on_where_its_parts_divide():
    assert digest("ab", "c") == digest(b"ab", b"c") != digest("a", "bc")


def test_a_source_digest_covers_names_and_contents_but_not_the_place_or_bytecode(tmp_path):
    def digest_of(root, files):
        for name, text in files.items():
            (path := tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return source_digest(tmp_path / root)

    original = digest_of("original", {"sub/a.py": "1"})
    assert digest_of("copy", {"sub/a.py": "1", "sub/__pycache__/a.pyc": "2", ".a.py.swp": "3"}) == original
    assert digest_of("edited", {"sub/a.py": "2"}) != original
    assert digest_of("renamed", {"sub/b.py": "1"}) != original
