"""The oldest nvcc that gsparse accepts compiles every family. `make test-oldest-nvcc` installs it and runs this."""

import os
from pathlib import Path

import pytest

import gsparse
from gsparse.cli import doctor
from gsparse.refine import screening
from gsparse.runtime import nvcc
from tests.ops.samples import FAMILIES, families_for, sources_of

PACKAGE = Path(gsparse.__file__).parent


@pytest.fixture
def oldest_nvcc(monkeypatch):
    if not (path := os.environ.get("GSPARSE_OLDEST_NVCC")):
        pytest.skip("GSPARSE_OLDEST_NVCC names no compiler; run `make test-oldest-nvcc`")
    monkeypatch.setattr(nvcc, "find_nvcc", lambda: str(Path(path).absolute()))
    assert tuple(map(int, nvcc.nvcc_version().split(".")[:2])) == nvcc.OLDEST_NVCC


@pytest.mark.slow
@pytest.mark.parametrize(("family", "arch"), families_for(70, 80, 90))
def test_it_compiles_the_family(oldest_nvcc, family, arch):
    for source in sources_of(family, arch):
        assert nvcc.compile_cubin(source, arch).registers > 0


@pytest.mark.slow
def test_it_compiles_the_kernels_that_verify_the_others(oldest_nvcc):
    for path in PACKAGE.rglob("*.cu"):
        assert nvcc.compile_cubin(path.read_text(), 90).registers > 0


@pytest.mark.slow
def test_it_serves_the_doctor_and_the_judge_of_refined_kernels(oldest_nvcc):
    assert doctor.check_compiler().endswith("for sm_70 to sm_90")
    screening.audit_for_gpu(doctor.EMPTY_KERNEL, 90, parameter_bytes=4)


def test_the_sample_has_every_family():
    assert set(FAMILIES) == {path.parent.name for path in PACKAGE.glob("ops/**/*.cu.j2")} - {"spmm"}
