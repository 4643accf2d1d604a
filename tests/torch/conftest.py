import pytest

torch = pytest.importorskip("torch")

from gsparse.runtime.devices import open_device  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def emulated(monkeypatch):
    """CPU tensors take the GPU's path, with the emulator in its place."""
    monkeypatch.setattr("gsparse.torch.bridge.device_for", lambda place: open_device("emulator"))


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulated")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def untimed(monkeypatch):
    """A GPU takes the likeliest plan, which spares a test the search."""
    from gsparse.torch import kernels

    monkeypatch.setattr(kernels, "_tunings", {})
    monkeypatch.setattr(kernels, "_search", lambda *case: kernels.Tuned(kernels.likeliest_plan(*case)))
