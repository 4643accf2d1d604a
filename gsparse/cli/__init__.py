"""The commands. `main` is `gsparse` itself, and each other one has a module of its name."""

from gsparse.cli.tune import main

__all__ = ["main"]
