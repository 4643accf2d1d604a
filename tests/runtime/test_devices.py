import warnings

import numpy as np
import pytest
import scipy.sparse

import gsparse
from gsparse.api.calls import UNASKED_EMULATION_LIMIT
from gsparse.runtime import devices
from gsparse.runtime.devices import gpu_count, open_device


@pytest.fixture
def no_gpu(monkeypatch):
    """Simulate a process that has no GPU and has not yet warned of that."""
    monkeypatch.setattr(devices, "probe_gpus", lambda: (0, "no NVIDIA driver is installed"))
    devices._fallback_emulator.cache_clear()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        yield heard


def test_auto_without_a_gpu_says_so_once_at_the_callers_line_and_emulates(no_gpu):
    for _ in range(2):
        assert (gsparse.compile(2 * np.eye(2)) @ [1, 2]).tolist() == [2, 4]
    (warning,) = no_gpu
    assert "no GPU was found (no NVIDIA driver is installed)" in str(warning.message)
    assert warning.filename == __file__


def test_asking_for_the_emulator_is_silent(no_gpu):
    assert open_device("emulator").emulated
    assert no_gpu == []


def test_auto_refuses_to_emulate_past_the_stated_work(no_gpu, tmp_path):
    matrix, path = scipy.sparse.eye_array(1000), tmp_path / "wide.safetensors"
    columns = UNASKED_EMULATION_LIMIT // (matrix.nnz + 1000)
    op = gsparse.compile(matrix, columns=columns)
    gsparse.compile(matrix, columns=columns + 1, device="emulator").save(path)
    for too_much in [
        lambda: gsparse.compile(matrix, columns=columns + 1),
        lambda: gsparse.load(path),
        lambda: op @ np.broadcast_to(np.float32(1), (1000, columns + 1)),
    ]:
        with pytest.raises(gsparse.Error, match=r'200,000,000.*device="emulator"'):
            too_much()


@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_asking_for_a_gpu_that_is_missing_says_why(no_gpu, name):
    with pytest.raises(gsparse.Error, match=r'no NVIDIA driver is installed.*device="emulator"'):
        open_device(name)


@pytest.mark.parametrize(
    ("status", "cause"),
    [(35, r"driver is too old for this CuPy.*cuda12"), (46, "CuPy cannot use the GPU: cudaErrorDevicesUnavailable")],
)
def test_a_gpu_that_cupy_cannot_start_is_our_error(monkeypatch, status, cause):
    runtime = pytest.importorskip("cupy").cuda.runtime

    def refuse():
        raise runtime.CUDARuntimeError(status)

    monkeypatch.setattr(devices, "probe_gpus", lambda: (1, ""))
    monkeypatch.setattr(runtime, "getDevice", refuse)
    with pytest.raises(gsparse.Error, match=cause):
        open_device("auto")


@pytest.mark.parametrize("name", ["cpu", "CUDA", "cuda:", "cuda:-1", "cuda:0\n", "", 0, None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(gsparse.Error, match="choose auto, cuda, cuda:N or emulator"):
        open_device(name)


@pytest.mark.gpu
def test_each_name_of_a_gpu_gives_the_same_device():
    gpu = open_device("cuda")
    assert open_device("auto") is open_device(f"cuda:{gpu.index}") is gpu
    assert not gpu.emulated
    assert gpu.hardware.arch >= 70
    assert gpu.hardware.shared_bytes >= 48 * 1024
    with pytest.raises(gsparse.Error, match="the GPUs here are numbered"):
        open_device(f"cuda:{gpu_count()}")


@pytest.mark.gpu
def test_running_out_of_memory_is_our_error():
    gpu = open_device("cuda")
    with pytest.raises(gsparse.Error, match="out of memory"), gpu.active():
        gpu.xp.empty(2**42, np.uint8)
