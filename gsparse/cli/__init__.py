"""The commands. `main` is `gsparse` itself, and every other command has a module of its own name."""

from gsparse.cli.tune import main

__all__ = ["main"]
