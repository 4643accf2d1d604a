import copy
import json
import os
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.sparse

import gsparse
from gsparse.ops.spmm.boxes import layout as boxes_layout
from tests.matrix_cases import integers, scattered
from tests.products import assert_multiplies, assert_rounds_from, untuned

# Version 1, written out: [[0, 2, 0, ..., 0, -1], [0, ...], [3, 0, ...]]. Every later release must load these.
DENSE = np.zeros((3, 10))
DENSE[[0, 0, 2], [1, 9, 0]] = 2, -1, 3
METADATA = {"format": "gsparse.operator", "version": "1", "shape": "[3, 10]", "precision": "fp16", "columns": "24"}
VALUES = np.array([2, -1, 3], np.float16)
CSR = {"indptr": np.array([0, 2, 2, 3], np.int64), "indices": np.array([1, 9, 0], np.int32), "values": VALUES}
BITMAP = {"bitmap": np.array([[0b10, 0b10], [0, 0], [0b1, 0]], np.uint8), "values": VALUES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "operator.safetensors"


def write(path, tensors, metadata):
    def present(items):
        return {name: item for name, item in items.items() if item is not None}

    safetensors.numpy.save_file(present(tensors), path, present(metadata))


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


def assert_loads_as(path, matrix):
    op, B = gsparse.load(path, device="emulator"), integers((matrix.shape[1], 24))
    assert_rounds_from(op @ B, matrix @ B)
    return op


@pytest.mark.parametrize("tensors", [CSR, BITMAP], ids=["csr", "bitmap"])
def test_version_1_loads(path, tensors):
    write(path, tensors, METADATA)
    assert_loads_as(path, DENSE)


def test_version_1_is_what_is_written(path):
    untuned(DENSE, "emulator").save(str(path))
    tensors, metadata = contents(path)
    np.testing.assert_equal(tensors, BITMAP)
    assert json.loads(metadata.pop("plan"))["strategy"] == "banded"
    assert metadata.pop("checksum").isdecimal()
    assert metadata == METADATA | {"order": "dense"}


@pytest.mark.parametrize(("density", "pattern"), [(0.01, {"indptr", "indices"}), (0.2, {"bitmap"})])
def test_the_smaller_form_of_the_pattern_is_written(path, density, pattern):
    matrix = scattered(30, 999, density)
    untuned(matrix, "emulator").save(path)
    assert contents(path)[0].keys() == {"values", *pattern}
    assert_loads_as(path, matrix)


@pytest.mark.parametrize("shape", [(0, 0), (0, 7), (7, 0), (7, 9), (2, 999)])
def test_a_matrix_without_nonzeros(path, shape, device_name, device):
    matrix = scipy.sparse.csr_array(shape)
    untuned(matrix, device_name).save(path)
    assert_multiplies(gsparse.load(path, device=device_name), matrix, device)


def test_every_bit_of_the_values_survives(path, device_name):
    values = np.array([0.0, -0.0, np.inf, np.nan, 6e-8], np.float32)
    untuned(scipy.sparse.csr_array((values, range(5), [0, 5])), device_name).save(path)
    assert contents(path)[0]["values"].tobytes() == values.astype(np.float16).tobytes()


def test_a_file_moves_between_devices(path, device_name, device):
    matrix = scattered(40, 40, 0.2)
    untuned(matrix, device_name, "warp_segment").save(path)
    assert_loads_as(path, matrix).save(path)
    loaded = gsparse.load(path, device=device_name)
    assert loaded.plan.name == "warp_segment"
    assert_multiplies(loaded, matrix, device)


HINT_DAMAGE = {
    "not JSON": lambda text: text[:-1],
    "not a plan": lambda text: "[1]",
    "nested without end": lambda text: "[" * 100_000,
    "unknown strategy": lambda text: text.replace("warp_segment", "of_a_later_release"),
    "unknown field": lambda text: text.replace('"lanes"', '"alleys"'),
    "illegal": lambda text: text.replace('"load": 4', '"load": 3'),
    "text for a number": lambda text: text.replace('"size": 32', '"size": "32"'),
    "float for an integer": lambda text: text.replace('"load": 4', '"load": 4.0'),
    "list for a word": lambda text: text.replace('"thread"', '["thread"]'),
}


@pytest.mark.parametrize("damage", HINT_DAMAGE)
def test_a_hint_that_does_not_suit_is_replaced(path, damage):
    untuned(DENSE, "emulator", "warp_segment").save(path)
    tensors, metadata = contents(path)
    write(path, tensors, {**metadata, "plan": HINT_DAMAGE[damage](metadata["plan"])})
    assert assert_loads_as(path, DENSE).plan == untuned(DENSE, "emulator", "auto").plan


def test_a_hint_that_is_too_large_for_this_device_is_replaced(path, monkeypatch):
    matrix = scattered(200, 200, 0.2)
    untuned(matrix, "emulator", {"block": "nonzeros(1)", "block_size": 128}).save(path)
    monkeypatch.setattr(boxes_layout, "SURE_TO_FIT", 0)
    monkeypatch.setattr(boxes_layout, "_total_memory", lambda xp: 5_000_000)
    assert assert_loads_as(path, matrix).plan.name != "custom"


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        (CSR, {"format": None}, "not a saved operator; gsparse.read opens"),
        (CSR, {"format": "gsparse.model"}, "a saved model, which gsparse.torch.load opens"),
        (CSR, {"version": "2"}, "format version 2, which needs a newer gsparse"),
        (CSR, {"version": "0"}, "damaged"),
        (CSR, {"version": "one"}, "damaged"),
        (CSR, {"shape": None}, "damaged: it lacks 'shape'"),
        (CSR, {"shape": "[3]"}, "damaged"),
        (CSR, {"shape": "[" * 100_000}, "damaged"),
        (CSR, {"shape": "[3, -10]"}, "damaged: a size is out of range"),
        (CSR, {"shape": "[3, 10.0]"}, "damaged: a size is out of range"),
        (CSR, {"columns": "0"}, "damaged: a size is out of range"),
        (CSR, {"columns": str(2**31)}, "damaged: a size is out of range"),
        (CSR, {"shape": "[4, 10]"}, "indptr has the wrong type or size"),
        (CSR, {"shape": "[3, 9]"}, "column indices are out of range"),
        (CSR, {"precision": "fp8"}, "unknown precision"),
        (CSR, {"precision": "bf16"}, "values has the wrong type or size"),
        ({**CSR, "values": None}, {}, "damaged: it lacks 'values'"),
        ({**CSR, "values": VALUES[:2]}, {}, "values has the wrong type or size"),
        ({**CSR, "indptr": np.array([0, 3, 2, 3])}, {}, "offsets do not rise"),
        ({**CSR, "indptr": np.array([0, 2, 2, 2**40])}, {}, "indices has the wrong type or size"),
        ({**CSR, "indices": np.array([9, 1, 0], np.int32)}, {}, "out of order"),
        ({**CSR, "indices": np.array([1, 1, 0], np.int32)}, {}, "out of order"),
        ({**CSR, "indices": np.array([-1, 1, 0], np.int32)}, {}, "out of range"),
        (BITMAP, {"shape": "[3, 17]"}, "bitmap has the wrong type or size"),
        ({"bitmap": np.ones((2**31 - 1, 0), np.uint8), "values": VALUES[:0]}, {"shape": f"[{2**31 - 1}, 0]"}, "empty"),
        (BITMAP, {"shape": "[3, 9]"}, "marks a column past the last"),
    ],
)
def test_a_damaged_foreign_or_newer_file_names_itself_and_the_cause(path, tensors, metadata, cause):
    write(path, tensors, METADATA | metadata)
    with pytest.raises(gsparse.Error, match=cause) as raised:
        gsparse.load(path, device="emulator")
    assert str(raised.value).startswith(f"{path}: ")


def test_a_file_cut_off_anywhere_is_refused(path):
    write(path, CSR, METADATA)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(gsparse.Error, match="damaged"):
            gsparse.load(path, device="emulator")


def test_what_safetensors_quotes_from_a_file_stays_on_one_line(path):
    write(path, CSR, METADATA)
    path.write_bytes(path.read_bytes().replace(b'"F16"', rb'"F\n"'))
    with pytest.raises(gsparse.Error, match=r"\A.*is not safetensors.*\Z"):
        gsparse.load(path, device="emulator")


def test_paths_that_cannot_be_used(tmp_path):
    op = untuned(DENSE, "emulator")
    causes = {
        tmp_path / "no" / "such": "(?i)no such file",
        tmp_path / "no" / "such\n": r"such\\n': ",
        tmp_path: "folder",
        f"{tmp_path}/new/": "folder",
        "": "folder",
        "a\0": "null character",
        3: "path",
    }
    for action in (op.save, gsparse.load, gsparse.read):
        for path, cause in causes.items():
            with pytest.raises(gsparse.Error, match=cause):
                action(path)


def test_a_tilde_means_home_as_it_does_to_read(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    untuned(DENSE, "emulator").save(f"~/{path.name}")
    assert path.exists()
    assert_loads_as(f"~/{path.name}", DENSE)


def test_a_failed_save_keeps_the_old_file_and_leaves_no_other(path, monkeypatch):
    def run_out_of_space(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.numpy, "save_file", run_out_of_space)
    with pytest.raises(gsparse.Error, match="No space left"):
        untuned(DENSE, "emulator").save(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: b"old"}


def test_a_saved_file_has_the_permissions_of_any_new_file(path, tmp_path):
    untuned(DENSE, "emulator").save(path)
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_saving_again_follows_a_link_and_keeps_a_private_file_private(path, tmp_path):
    path.touch(0o600)
    (link := tmp_path / "latest").symlink_to(path.name)
    untuned(DENSE, "emulator").save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_loads_as(path, DENSE)


def test_saving_replaces_nothing_but_a_file(path):
    os.mkfifo(path)
    with pytest.raises(gsparse.Error, match="not a regular file"):
        untuned(DENSE, "emulator").save(path)
    assert path.is_fifo()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_or_pickling_an_operator_points_to_saving(duplicate):
    with pytest.raises(gsparse.Error, match=r"op\.save"):
        duplicate(untuned(DENSE, "emulator"))
    identity = scipy.sparse.eye_array(2, format="csr")
    with pytest.raises(gsparse.Error, match="call prepare_spgemm again"):
        duplicate(gsparse.prepare_spgemm(identity, identity, device="emulator"))
