"""The `gsparse-doctor` command, which reports what gsparse finds on this machine, and what is missing."""

import argparse
import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

import gsparse
from gsparse.core.cache import cache_errors, cache_folder
from gsparse.core.errors import DeviceError, Error
from gsparse.evaluation.exits import console
from gsparse.runtime import nvcc
from gsparse.runtime.compiler import query_compiler
from gsparse.runtime.devices import open_device, probe_gpus

EMPTY_KERNEL = (
    '#include "device.cuh"\nstruct Params { int unused; };\nextern "C" __global__ void entry(const Params) {}\n'
)
OLDEST_TENSOR_CORE_ARCH = 80

Probe = Callable[[], str]  # It describes what it finds, or raises an Error that says what is missing.


@console()
def main() -> None:
    argparse.ArgumentParser(
        "gsparse-doctor",
        description="Reports the GPUs, driver, compilers, libraries and cache that gsparse finds, and what is missing.",
        epilog="The exit status is 1 if device=auto cannot compile and load a kernel, or the cache cannot be written.",
    ).parse_args()
    count = probe_gpus()[0]
    gpus = {f"cuda:{index}": partial(check_gpu, index) for index in range(count)}
    probes: dict[str, Probe] = {
        "gsparse": describe_installation,
        "cache": check_cache,
        "driver": check_driver,
        **(gpus or {"GPU": report_no_gpu}),
        "nvcc": check_compiler,
        "emulator": check_emulator,
        "cuSPARSE": partial(find_library, "cusparse", "baselines and sparse references"),
        "cuBLAS": partial(find_library, "cublas", "baselines and wide products of pruned weights"),
        "cuSPARSELt": partial(find_library, "cusparseLt", "the 2:4 baseline"),
        "torch": partial(find_package, "torch", "gsparse.torch"),
        "transformers": partial(find_package, "transformers", "gsparse-generate"),
    }
    found = {name for name, probe in probes.items() if run_probe(name, probe)}
    if not found >= {"cache", "cuda:0" if count else "emulator"}:
        raise SystemExit(1)


def run_probe(name: str, probe: Probe) -> bool:
    """Print a probe's line of the report, and return whether it found what it looks for."""
    try:
        is_found, text = True, probe()
    except Error as error:
        is_found, text = False, str(error)
    print(f"{name:13} {'found' if is_found else 'MISSING':8} {text}", flush=True)
    return is_found


def describe_installation() -> str:
    return f"{gsparse.__version__} in {Path(gsparse.__file__).parent}, on Python {platform.python_version()}"


def check_cache() -> str:
    kernels = cache_folder("kernels")
    with cache_errors(), tempfile.TemporaryFile(dir=kernels, buffering=0) as file:
        file.write(b"room")
        return f"{kernels.parent}, with {sum(1 for _ in kernels.iterdir()):,} kernels"


def check_driver() -> str:
    try:
        from cuda.bindings import driver

        version = driver.cuDriverGetVersion()[1]
    except (ImportError, RuntimeError):
        raise DeviceError(probe_gpus()[1]) from None
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


def report_no_gpu() -> str:
    raise DeviceError("so kernels run on the emulator, which checks results and times nothing")


def check_gpu(index: int) -> str:
    device = open_device(f"cuda:{index}")
    hardware = device.hardware
    try:
        device.build(EMPTY_KERNEL)
    except Error as error:
        raise DeviceError(f"{hardware.name} (sm_{hardware.arch}) cannot be given a kernel: {error}") from None
    families = "all kernels" if hardware.arch >= OLDEST_TENSOR_CORE_ARCH else "CUDA-core kernels only"
    return f"{hardware.name}: sm_{hardware.arch}, {hardware.multiprocessors} multiprocessors, {families}"


def check_compiler() -> str:
    archs = nvcc.supported_archs()
    nvcc.compile_cubin(EMPTY_KERNEL, archs[0])
    return f"{nvcc.nvcc_version()} at {nvcc.find_nvcc()}, for sm_{archs[0]} to sm_{archs[-1]}"


def check_emulator() -> str:
    open_device("emulator").build(EMPTY_KERNEL)
    return query_compiler("g++", "--version").splitlines()[0]


def find_library(name: str, purpose: str) -> str:
    try:
        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (DynamicLibNotFoundError, OSError, RuntimeError):
        raise DeviceError(f"for {purpose} on a GPU: install a CUDA toolkit, or gsparse[libraries]") from None


def find_package(name: str, purpose: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise Error(f"only for {purpose}: install gsparse[{name}]") from None


if __name__ == "__main__":
    main()
