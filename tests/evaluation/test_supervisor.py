import os

import pytest

from gsparse.core.errors import DeviceError, PlanError
from gsparse.evaluation.stages.running import Supervisor, TaskError


def start(announce):
    def work(error):
        announce("the last step")
        if error:
            raise error
        return os.getpid()

    return work


@pytest.mark.parametrize(
    ("error", "same_child"), [(DeviceError("a fault"), False), (PlanError("no plan"), True), (KeyError("a bug"), True)]
)
def test_only_a_device_s_fault_costs_the_child(error, same_child):
    with Supervisor(start, timeout=60) as worker:
        first = worker.run(None)
        with pytest.raises(TaskError, match=f"{error.args[0]}.*the last step"):
            worker.run(error)
        assert (worker.run(None) == first) == same_child


def test_the_child_ends_with_its_supervisor():
    with Supervisor(start, timeout=60) as worker:
        child = worker.run(None)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
