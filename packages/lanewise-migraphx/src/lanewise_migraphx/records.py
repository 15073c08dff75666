"""The facts that pass between processes, into the store and into reports."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from lanewise_migraphx.files import digest

OWN_PRECISION = "model"
Status = Literal[
    "ok", "wrong", "failed", "crashed", "timeout", "unplaced", "unusable", "lost", "skipped"
]


@dataclass(frozen=True)
class Stack:
    provider: str
    software: dict[str, str]
    device: str


@dataclass(frozen=True)
class Candidate:
    name: str
    exhaustive: bool = False
    switches: dict[str, str] = field(default_factory=dict)
    """Variables for the compile. MIGraphX reads each once in a process, so only a trial can."""
    options: dict[str, str] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        return f"{self.name}-{digest([self.exhaustive, self.switches, self.options])[:8]}"


DEFAULT = Candidate("default")
EXHAUSTIVE = Candidate("exhaustive", exhaustive=True)


@dataclass(frozen=True)
class Placement:
    nodes: int
    """Nodes that ran on the provider. Each of MIGraphX's is a whole partition of the graph."""
    on_cpu: dict[str, int]
    """The operators that were left to the CPU instead, with their counts."""


@dataclass(frozen=True)
class Program:
    """A compile that worked, and the files that it left."""

    candidate: Candidate
    compile_seconds: float
    placement: Placement
    files: dict[str, int]
    not_kept: str | None
    """Why there are no files, so that every session has to compile."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Program":
        parts = {"candidate": Candidate, "placement": Placement}
        return cls(**fields | {name: kind(**fields[name]) for name, kind in parts.items()})


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p90_ms: float
    p99_ms: float
    runs: int


@dataclass(frozen=True)
class Trial:
    """How one candidate fared."""

    candidate: Candidate
    status: Status
    detail: str | None = None
    compile_seconds: float | None = None
    placement: Placement | None = None
    error: float | None = None
    latency: Latency | None = None
    finalist: bool = False
    """The latency is from the interleaved final, not from the trial."""
    speedup: float | None = None
    runs_to_repay: int | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Trial":
        parts = {"candidate": Candidate, "placement": Placement, "latency": Latency}
        return cls(**fields | {n: kind(**fields[n]) for n, kind in parts.items() if fields[n]})


@dataclass(frozen=True)
class Verdict:
    """The result of the search for one set of shapes at one precision."""

    shapes: dict[str, tuple[int, ...]]
    precision: str
    winner: str | None
    summary: str
    complete: bool
    inputs: Literal["given", "seeded"]
    tolerance: float
    noise: float | None
    """The gain, as a fraction, that a finalist had to exceed."""
    not_kept: str | None
    trials: list[Trial]

    def trial(self, name: str | None) -> Trial | None:
        return next((trial for trial in self.trials if trial.candidate.name == name), None)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Verdict":
        shapes = {name: tuple(shape) for name, shape in fields["shapes"].items()}
        trials = [Trial.from_dict(trial) for trial in fields["trials"]]
        return replace(cls(**fields), shapes=shapes, trials=trials)
