import pytest

from gsparse.tuning import bench, search, winners
from tests.tuning.scripted import ScriptedRunner


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Give each test an empty folder of winners, while compiled kernels stay shared."""
    folder = tmp_path / "winners"
    folder.mkdir()
    monkeypatch.setattr(winners.WINNERS, "name", folder)
    return folder


@pytest.fixture(autouse=True)
def scripted_clock(monkeypatch):
    """Let a scripted runner state its own time. Others are timed as usual."""
    time_graph_us = bench.time_graph_us

    def timer(device, rotation, reset, cutoff):
        if isinstance(rotation[0], ScriptedRunner):
            return rotation[0].time_us(cutoff)
        return time_graph_us(device, rotation, reset, cutoff)

    monkeypatch.setattr(bench, "time_graph_us", timer)
    monkeypatch.setattr(search, "_compact_choices", {})
