import subprocess
import sys
from pathlib import Path

import gsparse


def test_the_public_names():
    names = ["Error", "Operator", "compile", "load", "prepare_spgemm", "read", "spgemm", "strategies"]
    assert sorted(gsparse.__all__) == names


def test_an_operators_public_names():
    names = {name for name in dir(gsparse.compile([[1]], device="emulator")) if not name.startswith("_")}
    assert names == {"T", "dtype", "matvec", "nbytes", "plan", "rmatvec", "save", "shape", "source", "update_values"}


def test_strategies_begin_with_auto_and_include_the_seven_named_ones():
    names = gsparse.strategies()
    assert names[0] == "auto"
    assert len(set(names)) == len(names)
    assert {f"{level}_{sums}" for level in ("thread", "warp", "block") for sums in ("total", "bitmap")} < set(names)
    assert "warp_segment" in names


def test_importing_and_emulating_load_no_heavy_package():
    script = "import sys, gsparse; gsparse.compile([[1]], device='emulator') @ [1]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True).split()
    assert "gsparse.operator" in loaded
    assert not {"hydra", "omegaconf", "snakemake", "pandas", "sklearn", "torch", "cupy"} & set(loaded)
