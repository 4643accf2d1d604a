"""Runs `scipy.io.loadmat` in a child process, because one wrong byte in a file can crash it or exhaust memory.

The child runs this file as a script, so it imports nothing from gsparse.
"""

import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import scipy.io

_BASE_MEMORY_BYTES = 2**30
_MEMORY_PER_FILE_BYTE = 400  # This allows four copies of what a compressed file may expand to.


def load_variables(path: Path) -> dict[str, Any]:
    """Return the variables of a MATLAB file, or raise ValueError if the child process fails."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread's buffer counts towards the limit.
    child = subprocess.run([sys.executable, "-P", __file__, path], capture_output=True, env=environment, check=False)
    if child.returncode:
        complaints = child.stderr.decode(errors="replace").strip().splitlines()
        raise ValueError(complaints[-1] if complaints else "it is damaged, and crashed SciPy's reader")
    return pickle.loads(child.stdout)  # The child wrote this pickle. It does not come from the file.


def _main(path: Path) -> None:
    limit = _BASE_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * path.stat().st_size
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with path.open("rb") as file:
        variables = {name: value for name, value in scipy.io.loadmat(file).items() if not name.startswith("__")}
    pickle.dump(variables, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
