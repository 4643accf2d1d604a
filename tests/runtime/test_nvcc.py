import shutil
import sys

import pytest

from gsparse.cli import doctor
from gsparse.core.errors import CompileError
from gsparse.evaluation.experiments.jobs import Jobs
from gsparse.evaluation.provenance import probe
from gsparse.runtime import nvcc
from gsparse.runtime.nvcc import compile_cubin, nvcc_version, supported_archs
from tests.runtime.small_kernel import SmallKernel

COPY = SmallKernel("float* x", "p.x[t] = p.x[t + 32];").source


def test_a_cubin_comes_with_its_source_and_its_resources():
    cubin = compile_cubin(COPY, 80)
    assert cubin.path.read_bytes().startswith(b"\x7fELF")
    assert cubin.source_path.read_text() == COPY
    assert 0 < cubin.registers <= 16
    assert cubin.spill_bytes == 0


def test_spills_are_reported():
    hoard = """volatile float* x = p.x; float held[100];
        UNROLL for (int i = 0; i < 100; i++) held[i] = x[i];
        UNROLL for (int i = 0; i < 100; i++) x[i] = held[99 - i];"""
    cubin = compile_cubin(SmallKernel("float* x", hoard).source, 80)
    assert cubin.registers <= 64  # Each of 1024 threads may have at most 64.
    assert cubin.spill_bytes >= 4 * (100 - 64)


def test_hopper_gets_its_own_instructions():
    source = SmallKernel("float* x", 'asm volatile("wgmma.fence.sync.aligned;");').source
    assert "sm_90a" in compile_cubin(source, 90).path.with_name("log.txt").read_text()


def test_paths_with_spaces_commas_and_accents(tmp_path, monkeypatch):
    folder = tmp_path / "Müller, José $HOME $(touch marked)"
    monkeypatch.setattr(nvcc, "INCLUDE", shutil.copytree(nvcc.INCLUDE, folder / "include"))
    monkeypatch.setenv("GSPARSE_CACHE", str(folder / "cache"))
    assert compile_cubin(COPY, 80).path.is_relative_to(folder)
    assert not any(folder.rglob("marked"))


@pytest.mark.parametrize(
    ("source", "arch", "cause"),
    [
        (COPY.replace("p.x[t] =", "p.y[t] ="), 80, r'kernel.cu\(6\): error: .* has no member "y"'),
        (COPY.replace(" entry(", " other("), 80, "defines no .* named entry"),
        (COPY, 20, "needs a GPU of sm_70 or later, not sm_20"),
        (COPY, 990, "cannot compile for sm_990: .* a later CUDA toolkit"),
    ],
    ids=["mistake", "no entry", "old GPU", "new GPU"],
)
def test_a_refusal_names_its_cause(source, arch, cause):
    with pytest.raises(CompileError, match=cause):
        compile_cubin(source, arch)


def test_a_missing_nvcc_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(nvcc, "find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CompileError, match=r"pip install 'gsparse\[nvcc\]'"):
        nvcc.find_nvcc.__wrapped__()


def test_nvcc_tells_its_archs_and_version():
    assert {75, 80, 90} <= set(supported_archs())
    assert int(nvcc_version().split(".")[0]) >= 12


@pytest.fixture
def pretend_nvcc(tmp_path, monkeypatch):
    """Install a compiler that prints a version, and creates the file `compiled` if it is asked for anything more."""

    def install(version):
        path = tmp_path / "nvcc"
        path.write_text(
            f'#!/bin/sh\ncase $1 in --version) echo "Cuda compilation tools, V{version}";;\n'
            f'--list-gpu-code) echo sm_50 sm_80;;\n*) touch "{tmp_path}/compiled";; esac\n'
        )
        path.chmod(0o755)
        monkeypatch.setattr(nvcc, "find_nvcc", lambda: str(path))

    return install


@pytest.mark.parametrize("version", ["9.9.0", "11.8.89", "unknown"])
def test_an_old_nvcc_is_refused_before_it_compiles(pretend_nvcc, tmp_path, version):
    pretend_nvcc(version)
    with pytest.raises(CompileError, match=r"version.* needs nvcc 12\.0 or later"):
        compile_cubin(COPY, 80)
    assert not (tmp_path / "compiled").exists()


@pytest.mark.parametrize("version", ["12.0.76", "12.10.1", "13.0.88"])
def test_a_later_nvcc_is_accepted(pretend_nvcc, version):
    pretend_nvcc(version)
    assert nvcc_version() == version


def test_only_the_gpus_that_the_kernels_support_count(pretend_nvcc):
    pretend_nvcc("13.0.88")
    assert supported_archs() == [80]
    with pytest.raises(CompileError, match=r"13\.0\.88 cannot compile for sm_70: .* an older CUDA toolkit"):
        compile_cubin(COPY, 70)


def test_the_doctor_and_the_workflow_name_an_old_nvcc_and_the_emulator_does_without(pretend_nvcc, monkeypatch, capsys):
    pretend_nvcc("11.8.89")
    monkeypatch.setattr(sys, "argv", ["gsparse-doctor"])
    monkeypatch.setattr(doctor, "probe_gpus", lambda: (0, "no NVIDIA driver is installed"))
    doctor.main()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("nvcc"))
    assert "MISSING" in line
    assert "is version 11.8.89, but gsparse needs nvcc 12.0" in line
    with pytest.raises(CompileError, match=r"is version 11\.8\.89"):
        Jobs({"overrides": "device=emulator"})
    assert probe("emulator").compiler == ""
