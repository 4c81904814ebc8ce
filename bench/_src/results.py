"""What results.json holds. Readers must ignore keys they do not know; FORMAT rises only if a key changes."""

import contextlib
import dataclasses
import enum
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from bench._src.readers import records
from bench._src.shape import Shape
from bench._src.work import Work, useful
from jax_attn._tools import cli

FORMAT = 1
MAX_BYTES = 2**29
SOURCES = "kernel sources"


class Status(enum.StrEnum):
    OK = "ok"
    WRONG = "wrong"  # It broke the pass rule, and so has no timing.
    UNSUPPORTED = "unsupported"
    ERROR = "error"


@dataclasses.dataclass(frozen=True)
class Spread:
    median: float
    p10: float
    p90: float

    def __post_init__(self) -> None:
        if not 0 < self.p10 <= self.median <= self.p90:
            raise ValueError("times must be above 0, with p10 <= median <= p90")


@dataclasses.dataclass(frozen=True)
class Timing:
    latency_us: Spread  # On the run's clock, with warm caches.
    cold_us: Spread | None  # The same after evicting L2. None on a CPU.
    host_us: Spread | None  # Until the call returns. None on a CPU, where torch returns only when done.
    wall_us: Spread  # Until the result is ready.
    calls: int
    outside_kernels_us: float | None = None  # The part of the latency that is not in jax_attn's kernels.
    by_events: str = ""  # Why CUDA events took the device times in place of CUPTI, if they did.

    def same_clock(self, other: "Timing") -> bool:
        return bool(self.by_events) == bool(other.by_events)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one backend did on one case."""

    status: Status
    reason: str = ""
    setting: str = ""
    differences: tuple[str, ...] = ()
    allowance_used: float | None = None
    max_error: float | None = None
    max_error_ratio: float | None = None  # flash-attn's measure: over plain PyTorch's error.
    timing: Timing | None = None
    compile_s: float | None = None
    plan_us: float | None = None  # Ours is a part of the latency; a peer's comes on top of it.
    peak_bytes: int | None = None
    kernel: str = ""  # Which of ours ran.

    def __post_init__(self) -> None:
        if self.timing and self.status != Status.OK:
            raise ValueError(f"an outcome that is {self.status} cannot have a timing")


@dataclasses.dataclass(frozen=True)
class Measurement:
    suite: str
    case: Shape  # As it ran.
    outcomes: dict[str, Outcome]  # By backend.
    scaled: str = ""  # How the case differs from the one that `list` prints under its name.
    fault: str = ""  # The process crashed or hung, so some outcomes or all are missing.

    @functools.cached_property
    def work(self) -> Work:
        return useful(self.case)

    @property
    def timed(self) -> bool:
        return any(outcome.timing for outcome in self.outcomes.values())

    def latency_us(self, backend: str) -> float | None:
        outcome = self.outcomes.get(backend)
        return outcome.timing.latency_us.median if outcome and outcome.timing else None


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    """What is recorded of a backend."""

    name: str
    ours: bool
    interpreted: bool
    obstacle: str | None


@dataclasses.dataclass(frozen=True)
class Coverage:
    name: str
    about: str
    cases: int
    left_out: int  # Neither measured nor skipped.
    skipped: dict[str, int]  # By reason.
    digest: str  # Of its cases, so that a run resumes only on the same ones.


@dataclasses.dataclass(frozen=True)
class Ceilings:
    gb_per_s: float
    tflop_per_s: float
    method: str

    def __post_init__(self) -> None:
        if not (self.gb_per_s > 0 and self.tflop_per_s > 0):
            raise ValueError("ceilings must be above 0")


@dataclasses.dataclass(frozen=True)
class Environment:
    platform: str  # As JAX reports it, like `device_kind`.
    device_kind: str
    memory_bytes: int
    host: str
    date: str
    versions: dict[str, str]
    kernel_hash: str
    xla_flags: str = ""  # Under which the JAX backends were compiled.
    tuning_hash: str = ""  # Of the user's tuning tables, if there are any.

    def __post_init__(self) -> None:
        if self.platform not in ("cpu", "gpu"):
            raise ValueError(f"the platform is {self.platform!r}; there is a clock only for cpu and gpu")

    @property
    def on_gpu(self) -> bool:
        return self.platform == "gpu"

    @property
    def hardware(self) -> str:
        return self.device_kind if self.on_gpu else f"a CPU ({self.host})"


@dataclasses.dataclass
class Results:
    environment: Environment
    backends: list[BackendInfo] = dataclasses.field(metadata={records.KEY: "contestants"})
    ceilings: Ceilings | None
    suites: list[Coverage]
    measurements: list[Measurement]
    finished: bool  # False while it runs, and so after an interruption.

    def __post_init__(self) -> None:
        suites, backends = ({each.name for each in listed} for listed in (self.suites, self.backends))
        for each in self.measurements:
            if strangers := ({each.suite} - suites) | (each.outcomes.keys() - backends):
                raise ValueError(f"a measurement names {min(strangers)!r}, which is no suite or backend")

    def add(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        self.suites = [
            dataclasses.replace(suite, left_out=suite.left_out - (suite.name == measurement.suite))
            for suite in self.suites
        ]

    def of(self, suite: str) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.suite == suite]

    def having(self, status: Status) -> list[tuple[Measurement, BackendInfo, Outcome]]:
        return [
            (measurement, backend, outcome)
            for measurement in self.measurements
            for backend in self.backends
            if (outcome := measurement.outcomes.get(backend.name)) and outcome.status == status
        ]

    def timings(self) -> Iterator[Timing]:
        return (own.timing for each in self.measurements for own in each.outcomes.values() if own.timing)

    def differences(self, other: "Results") -> list[str]:
        """What keeps the two runs' measurements from belonging together."""
        own, others = self._marks(), other._marks()
        return [what for what in own if own[what] != others[what]]

    def _marks(self) -> dict[str, object]:
        environment = self.environment
        return {
            "cases": [(suite.name, suite.digest) for suite in self.suites],
            "hardware": (environment.device_kind, environment.memory_bytes, environment.host),
            "library versions": environment.versions,
            "peers": {each.name for each in self.backends if not each.obstacle},
            "XLA flags": environment.xla_flags,
            "tuning tables": environment.tuning_hash,
            SOURCES: environment.kernel_hash,
        }

    @property
    def faults(self) -> int:
        """Calls of ours that raised an error, and cases that crashed or hung."""
        errors = sum(backend.ours for _, backend, _ in self.having(Status.ERROR))
        return errors + sum(bool(measurement.fault) for measurement in self.measurements)


def save(results: Results, path: Path) -> None:
    cli.save(path, _text(results))


def load[R: Results](path: Path, kind: type[R]) -> R:
    return records.build(kind, _stored(path), str(path))


def reload[R: Results](path: Path, kind: type[R]) -> R:
    """Needs no pydantic, and so takes only a file that holds just what `save` would write."""
    stored = _stored(path)
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if json.loads(_text(found := records.restore(kind, stored))) == stored:
            return found
    raise cli.BadInput(f"{path} was edited, or written by another version")


def _text(results: Results) -> str:
    return cli.to_json({"format": FORMAT, **records.plain(results)}) + "\n"


def _stored(path: Path) -> dict[str, object]:
    values = [value for _, value in records.read(path, MAX_BYTES)]
    if len(values) != 1 or not isinstance(values[0], dict) or "format" not in values[0]:
        raise cli.BadInput(f"{path} has no key 'format'; it must be a file that `run` or `qualify` wrote")
    if values[0]["format"] != FORMAT:
        raise cli.BadInput(f"{path} has format {values[0]['format']!r}; this version reads format {FORMAT}")
    return values[0]
