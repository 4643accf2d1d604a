"""What an operation provides so that a language model may rewrite its kernels, and how rewrites are applied."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import msgspec
import numpy as np

from gsparse.core.cache import digest
from gsparse.core.errors import Error
from gsparse.core.launch import Launch, LaunchConfig, Step
from gsparse.core.precision import Precision
from gsparse.core.protocol import Device, Operation, Plan
from gsparse.core.xp import Array

JUDGED_ALIGNMENT = 256  # The judge's arrays have this alignment, as do whole arrays of CuPy and torch.
OUTPUT = "C"  # This is the output's name in the arena.

AnyStep = TypeVar("AnyStep")


class Rejection(Error):
    """The reason why an answer does not replace the incumbent. Its text goes to the model as feedback."""


class Rewrite(msgspec.Struct, frozen=True):
    """A model's kernel, which takes the place of one launch and gets the same parameters."""

    replaces: str  # This is the `launch_id` of that launch.
    source: str
    config: LaunchConfig = msgspec.field(name="shape")
    parameter_bytes: int

    def __post_init__(self) -> None:
        grid, threads, shared_bytes, _, cluster = self.config
        if not all(0 <= size < 2**31 for size in (*grid, threads, shared_bytes, cluster, self.parameter_bytes)):
            raise ValueError("a size of the rewritten launch is out of range")


class Candidate(NamedTuple):
    """A plan, with a model's kernels for some of its launches."""

    plan: Any
    rewrites: tuple[Rewrite, ...] = ()

    @classmethod
    def of(cls, plan: Any) -> Self:
        """Take apart a plan that `Refinable.wrap` may have made."""
        return cls(plan.base, plan.rewrites) if hasattr(plan, "rewrites") else cls(plan)

    def __str__(self) -> str:
        return f"{self.plan}; rewritten by a language model" if self.rewrites else str(self.plan)

    def with_rewrite(self, new: Rewrite) -> "Candidate":
        return Candidate(self.plan, (*(old for old in self.rewrites if old.replaces != new.replaces), new))


def launch_id(launch: Launch) -> str:
    """Return a name for a launch's source and sizes, which begins with the digest of the source."""
    grid, threads, shared_bytes, _, _ = launch.config
    return f"{digest(launch.source)} {[int(size) for size in (*grid, threads, shared_bytes)]}"


def apply_rewrites(steps: Iterable[AnyStep], rewrites: Iterable[Rewrite]) -> list[AnyStep]:
    """Return the steps with the rewrites in place. These never get dependent launch, so they cannot forget to wait."""
    by_id = {each.replaces: each for each in rewrites}

    def replace(step: Any) -> Any:
        if isinstance(step, Launch) and (new := by_id.get(launch_id(step))):
            return step._replace(source=new.source, config=new.config._replace(dependent=False))
        return step

    return list(map(replace, steps))


class Values(NamedTuple):
    """The values of A and of B: flat, on the host, and in the storage type."""

    a: np.ndarray
    b: np.ndarray


class Arena(Protocol):
    """Named buffers on the device, each between guard bands that the judge checks after every call."""

    def __getitem__(self, name: str) -> Array:
        """Return the bytes of a buffer."""

    def address(self, name: str) -> int: ...

    def put(self, name: str, content: np.ndarray) -> Array:
        """Fill a buffer that a call must leave as it was, and return its bytes. It stays in place if its size does."""

    def allocate(self, name: str, nbytes: int) -> Array:
        """Return the bytes of a buffer that a call may write. A new one is full of NaN, and an old one is untouched."""


class Harness(Protocol):
    """A product set up in an arena. The references stay on the host, where no kernel can find them."""

    sizes: tuple[int, int]  # These are the lengths of `Values`.

    def launches(self, plan: Any, values: Values) -> list[Step]:
        """Overwrite the operands, and return the steps of a call. The output and scratch memory stay as they are."""

    def integers(self, seed: int) -> Values:
        """Return values for which every sum is exact."""

    def reference(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return the output in float64 and the bound on each element's error, both flat and in the order of memory."""

    def describe_position(self, index: int) -> str:
        """Return where an element of the output lies, in words."""

    def describe_layout(self, plan: Any) -> str:
        """Return how the plan stores the matrix, in words."""

    def confines_nan(self, plan: Any) -> bool:
        """Return whether a NaN in B must reach only the sums that it belongs to."""

    def least_bytes(self, plan: Any) -> int:
        """Return the bytes that a call must read and write."""


class Subject(NamedTuple):
    """A product to refine. It holds patterns and no values, so none can reach the model or its code."""

    precision: Precision
    rules: str  # They tell the model what a kernel must compute, and how to write a plan.
    description: str
    make_harness: Callable[[Arena, Device], Harness]  # It is pickled for the judge's process.


class Refinable(Operation):
    """An operation whose kernels a language model may rewrite."""

    @abstractmethod
    def refined_problem(self) -> Any:
        """Return the problem for which kernels are rewritten, which is the one that the library would solve."""

    @abstractmethod
    def pattern_key(self) -> Hashable:
        """Return a value with a stable `repr` for all about the fixed operands that a kernel may rely on."""

    @abstractmethod
    def subject(self) -> Subject:
        """Return what the model and the judge work on, or raise PlanError if these operands cannot be refined."""

    def check_refinable(self, strategy: str) -> None:
        """Raise PlanError if the plans of this strategy cannot be refined."""

    def wrap(self, candidate: Candidate, scope: str) -> Plan | None:
        """Return a plan that runs the candidate's rewrites, or None if this operation's plans cannot carry any.

        That plan has the attributes `base`, `rewrites`, `problem` and `scope`.
        """
        return None
