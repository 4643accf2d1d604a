import pytest

from gsparse.tuning import winners


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """An empty folder of winners, while compiled kernels stay shared."""
    folder = tmp_path / "winners"
    folder.mkdir()
    monkeypatch.setattr(winners, "cache_folder", lambda kind: folder)
    return folder
