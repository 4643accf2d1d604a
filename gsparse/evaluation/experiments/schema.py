"""The keys that the files under conf/ and their overrides may set. Hydra refuses any other."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from gsparse.refine.settings import Settings


@dataclass
class DeviceChoice:
    name: str = "auto"


@dataclass
class Suite:
    """A set of matrices."""

    suitesparse: list[str] = field(default_factory=list)  # Group/Name
    filter: dict[str, Any] = field(default_factory=dict)  # conditions on the SuiteSparse index
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    data: str | None = None  # the files in its matrices/ join, each in the place of a download of its name
    generators: dict[str, Any] = field(default_factory=dict)  # matrix name: {generator: NAME, **arguments}
    shapes: list[str] = field(default_factory=list)  # ROWSxCOLS of weights, which the sweep says how to prune
    groups: dict[str, list[str]] = field(default_factory=dict)  # a kind: its matrices' names, with wildcards


@dataclass
class Sweep:
    """Every combination of a suite's matrices with the listed values."""

    suite: str = MISSING  # a file in conf/suite
    operator: str = "spmm"
    columns: list[int] = field(default_factory=list)  # for spmm
    precision: list[str] = MISSING
    quantize: list[str] = field(default_factory=list)
    repeated: bool = False  # for spgemm: new values in patterns that are known
    strategy: list[str] = field(default_factory=lambda: ["auto"])
    plan: dict[str, Any] = field(default_factory=dict)  # a written plan, which takes the place of `auto`
    effort: list[str] = field(default_factory=lambda: ["default"])
    deterministic: bool = False
    held_out: bool = False  # a matrix is planned by a cost model that was trained without its group
    widths_each: int | None = None  # a matrix gets only so many of the widths, which go round
    patterns: list[str] = field(default_factory=lambda: ["random"])
    sparsity: list[float] = field(default_factory=lambda: [0.5])
    layout: str = "row"
    cold: bool = False
    dependent_launch: bool = False
    encode_at: int | None = None  # `auto` chooses its strategy at this width and keeps it at the others
    baselines: dict[str, list[int] | None] = field(default_factory=dict)  # name: its widths, or null for all
    preparation: list[str] = field(default_factory=list)  # measures gsparse.compile in these ways, and no product


@dataclass
class WorkflowConfig:
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    # In place of sweeps: a module of gsparse.evaluation that measures by itself, and what it is always told.
    program: list[str] = field(default_factory=list)
    arguments: str = ""  # more for that program, as a shell would split them
    includes: list[str] = field(default_factory=list)  # EXPERIMENT or EXPERIMENT.SWEEP, whose rows stay that one's

    # Each of these, when given, takes the place of every sweep's own.
    suite: Suite = field(default_factory=Suite)
    operator: str = ""
    columns: list[int] = field(default_factory=list)
    precision: list[str] = field(default_factory=list)
    quantize: list[str] = field(default_factory=list)
    strategy: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    effort: list[str] = field(default_factory=list)
    deterministic: bool = False

    matrices: list[str] = field(default_factory=list)  # keeps the matrices whose names match; * and ? are wildcards
    skip_measured: bool = MISSING  # leaves out the rows that the results folder already holds as verified
    device: DeviceChoice = field(default_factory=DeviceChoice)
    gpus: int = 1  # timed jobs at once, each on a GPU of its own
    machine: str | None = None  # a file from the stage `probe`, which describes the GPU in place of this host's
    timeout: float = MISSING  # the seconds after which one step of a measurement counts as hung
    read_bandwidth: dict[str, float] = field(default_factory=dict)  # GPU model: TB/s
    results: str = MISSING  # the folder for measurements and tables
    build: str = MISSING  # the folder for intermediate files
    training: str | None = None  # the results folder whose survey trains cost models; by default the committed one
    change_survey: bool = False  # lets a run replace the rows that cost models are trained on


@dataclass
class CliConfig:
    matrix: str = MISSING
    operator: str = "spmm"
    columns: int | None = None
    precision: list[str] = field(default_factory=list)
    quantize: str | None = None
    strategy: list[str] = MISSING
    plan: dict[str, Any] = field(default_factory=dict)
    effort: str = "default"
    deterministic: bool = False
    explain: bool = False
    export: str | None = None
    device: DeviceChoice = field(default_factory=DeviceChoice)
    layout: str = "row"
    refine: Settings = field(default_factory=Settings)


@dataclass
class PruneConfig:
    output: str = MISSING
    matrix: str | None = None
    shape: str | None = None
    pattern: str = "magnitude"
    sparsity: float = 0.5
    precision: list[str] = field(default_factory=list)
    seed: int = 0
