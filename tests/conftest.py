import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

from gsparse.runtime.devices import gpu_count, open_device
from tests.faulty import Faults

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Gives the run a cache of its own, which xdist's workers and child processes inherit."""
    if not os.environ.get("GSPARSE_CACHE"):
        folder = tempfile.TemporaryDirectory(prefix="gsparse-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GSPARSE_CACHE"] = folder.name


@pytest.fixture(scope="session")
def data():
    """The folder of real matrices and input files."""
    if not os.environ.get("GSPARSE_DATA"):
        pytest.skip("GSPARSE_DATA is not set")
    return Path(os.environ["GSPARSE_DATA"])


def pytest_collection_modifyitems(items):
    if gpu_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_name(request):
    return request.param


@pytest.fixture(scope="session")
def device(device_name):
    return open_device(device_name)


@pytest.fixture
def faulty(device, monkeypatch, tmp_path):
    return Faults(device, monkeypatch, tmp_path / "cache")
