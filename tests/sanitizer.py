"""Runs Python in a child process in which `Emulator(sanitize=True)` works."""

import subprocess
import sys
from pathlib import Path

from gsparse.runtime.emulator import sanitizer_environment


def run_sanitized(script, *arguments):
    command, root = [sys.executable, "-c", script, *arguments], Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, env=sanitizer_environment(), capture_output=True, text=True)
