import sys
from pathlib import Path

import pytest

MATRIX = "%%MatrixMarket matrix coordinate real general\n3 4 3\n1 1 1.5\n2 4 -2\n3 2 3\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds a.mtx, and return its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    Path("a.mtx").write_text(MATRIX)

    def run(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["gsparse", *arguments])
        try:
            main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
