import os
import select

import pytest

from gsparse.core.errors import CompileError
from gsparse.runtime import compiler


def test_the_time_limit_ends_the_compilers_children_too(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "TIME_LIMIT_S", 1)
    os.mkfifo(tmp_path / "held")
    with os.fdopen(os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), "rb") as held:
        with pytest.raises(CompileError, match="sh did not finish within 1 s"):
            compiler.run_compiler(["sh", "-c", "sleep 60 > held & wait"], tmp_path)
        # A pipe that nobody writes to becomes readable only when its last writer has gone.
        assert select.select([held], [], [], 10)[0]


def test_a_compiler_has_a_limit_that_outlives_its_caller():
    result = compiler.run_compiler(["sh", "-c", "sleep 0.5; ulimit -t"])
    assert int(result.stdout) == 2 * compiler.TIME_LIMIT_S
