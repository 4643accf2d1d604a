"""Lists the source files that each kind of result depends on, so that an edit reruns only what it affects."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).absolute().parents[1]
# The Snakefile lies here. In a wheel this is a folder of its own, because Snakemake puts it on the module path.
PIPELINE = PACKAGE / "pipeline" if (PACKAGE / "pipeline").is_dir() else PACKAGE.parent

READING = ("matrices/**/*", "evaluation/stages/building.py")
PRUNING = ("matrices/pruning.py",)
RECORDING = ("evaluation/stages/measuring.py", "evaluation/store/records.py")
MEASURING = ("api/*", "core/*", "runtime/**/*", "tuning/**/*", *RECORDING)
LIBRARIES = ("ops/*/baselines*", "ops/*/baselines/*", "ops/*/workload.py")
KERNELS = ("ops/**/*",)
MODEL = ("matrices/**/*.py", "ops/**/*.py", "tuning/**/*.py", "evaluation/stages/learning.py")
TABLES = ("evaluation/tables/*", "evaluation/store/results.py")


@cache
def version_of(*globs: str) -> str:
    """Return a hash of the package's files that match these patterns."""
    digest = hashlib.sha256()
    for path in sorted({path for glob in globs for path in PACKAGE.glob(glob)}):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
