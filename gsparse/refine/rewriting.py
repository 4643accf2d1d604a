"""Puts a model's kernel in the place of one of a plan's launches."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gsparse.core.launch import LaunchConfig
from gsparse.runtime.device import Device, Launcher


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def name_of_launch(source: str, shape: LaunchConfig) -> str:
    """Dependent launch plays no part: a model's kernel never gets it, so it cannot forget to wait."""
    return f"{digest_of(source)} {[int(size) for size in (*shape.grid, shape.threads, shape.shared_bytes)]}"


@dataclass(frozen=True)
class Rewrite:
    replaces: str  # the name of a launch
    source: str
    shape: LaunchConfig
    parameter_bytes: int

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        (x, y, z), threads, shared_bytes, _, cluster = data["shape"]
        sizes = x, y, z, threads, shared_bytes, cluster, data["parameter_bytes"]
        sizes_fit = all(type(size) is int and 0 <= size < 2**31 for size in sizes)
        if not (sizes_fit and type(data["replaces"]) is type(data["source"]) is str):
            raise ValueError("a model's kernel is described wrongly")
        shape = LaunchConfig((x, y, z), threads, shared_bytes, cluster=cluster)
        return cls(data["replaces"], data["source"], shape, data["parameter_bytes"])


class Candidate(NamedTuple):
    """A plan of any kind, with a model's kernels for some of its launches."""

    plan: Any
    rewrites: tuple[Rewrite, ...] = ()

    def __str__(self) -> str:
        return f"{self.plan}; rewritten by a language model" if self.rewrites else str(self.plan)

    def with_rewrite(self, new: Rewrite) -> "Candidate":
        return Candidate(self.plan, (*(old for old in self.rewrites if old.replaces != new.replaces), new))


class RewritingDevice:
    """A device that launches the rewrites when it is asked for what they replace."""

    def __init__(self, device: Device, rewrites: tuple[Rewrite, ...]) -> None:
        self._device, self._rewrites = device, {each.replaces: each for each in rewrites}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def resolved(self, source: str, shape: LaunchConfig) -> tuple[str, LaunchConfig]:
        rewrite = self._rewrites.get(name_of_launch(source, shape))
        return (rewrite.source, rewrite.shape) if rewrite else (source, shape)

    def launcher(self, source: str, shape: LaunchConfig) -> Launcher:
        return self._device.launcher(*self.resolved(source, shape))


_shared: Callable[..., Any] = functools.cache(RewritingDevice)  # since kernels are cached by their device


def rewriting(device: Device, rewrites: tuple[Rewrite, ...]) -> Device:
    return _shared(device, rewrites) if rewrites else device
