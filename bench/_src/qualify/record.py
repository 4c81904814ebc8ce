"""A qualification's file: everything in results.json, the checks, its own timings and the goals."""

import dataclasses
from collections.abc import Iterator

from bench._src.process.finding import FAULTS, Result, gist
from bench._src.qualify.assembler import Assembler
from bench._src.qualify.code_hash import CodeHash
from bench._src.qualify.goals import Standing
from bench._src.results import Ceilings, Measurement, Outcome, Results, Timing

PLAIN = "plain"


@dataclasses.dataclass(frozen=True)
class Check:
    stage: str
    name: str
    kernel: str | None  # The kind of kernel that it is evidence for, such as paged_prefill.
    result: Result = Result.LEFT_OUT  # Until it ends, so that a run that is cut short leaves a true record.
    detail: str = ""
    seconds: float = 0.0
    ran: str = ""  # The kernel that served it, by the name that `select` gives it.

    def __str__(self) -> str:
        return f"{self.stage}: {self.name}{self.ran and f' ({self.ran})'}: {self.result}: {gist(self.detail)}"


@dataclasses.dataclass(frozen=True)
class ABResult:
    """A plain variant beside the default, on the same inputs."""

    variant: str
    case: str
    default: Outcome
    plain: Outcome

    def __str__(self) -> str:
        if not (self.default.timing and self.plain.timing):
            return f"{self.variant} on {self.case}: {self.plain.status}; the default: {self.default.status}"
        default, plain = self.default.timing.latency_us, self.plain.timing.latency_us
        verdict = "faster" if plain.p90 < default.p10 else "slower" if plain.p10 > default.p90 else "a tie"
        times = f"{plain.median:,.1f} µs for the default's {default.median:,.1f}"
        return f"{self.variant} on {self.case}: {times}: {verdict}"


@dataclasses.dataclass(frozen=True)
class Cost:
    """The time of a call with one option. The others are compared with the `PLAIN` one."""

    call: str
    option: str
    timing: Timing
    kernel: str = ""

    def among(self, costs: list["Cost"]) -> str:
        line = f"{self.call}, {self.option}{self.kernel and f' ({self.kernel})'}: {self.us:,.1f} µs"
        for plain in costs:
            if (plain.call, plain.option) == (self.call, PLAIN) and plain is not self:
                line += f", {self.us / plain.us:.2f} times the {PLAIN} call's"
                line += "" if plain.timing.same_clock(self.timing) else ", by another clock"
        return line

    @property
    def us(self) -> float:
        """With a cold L2, where an FP8 pool would otherwise fit and a bfloat16 one not."""
        return (self.timing.cold_us or self.timing.latency_us).median


@dataclasses.dataclass(frozen=True)
class ModelStep:
    about: str
    timings: dict[str, Timing]  # By the attention that it used.

    def __str__(self) -> str:
        times = (
            f"{name}: {timing.latency_us.median:,.0f} µs busy, {timing.wall_us.median:,.0f} µs to the result"
            for name, timing in self.timings.items()
        )
        return "\n".join([f"A decode step with random weights ({self.about}):", *times])


@dataclasses.dataclass(frozen=True)
class BesideFa2:
    case: str
    goal: float
    ours: Outcome
    peer: Outcome

    def __str__(self) -> str:
        if not (self.ours.timing and self.peer.timing):
            return f"{self.case}: unmeasured; ours: {self.ours.status}; the peer: {self.peer.status}"
        speed = self.peer.timing.latency_us.median / self.ours.timing.latency_us.median
        state = "met" if speed >= self.goal else "missed"
        return f"{self.case}: {speed:.2f} times its speed; {self.goal} is {state}"


@dataclasses.dataclass
class Record(Results):
    rehearsal: bool
    checks: list[Check]
    variants: list[ABResult] = dataclasses.field(default_factory=list)
    costs: list[Cost] = dataclasses.field(default_factory=list)
    model_step: ModelStep | None = None
    beside_fa2: list[BesideFa2] = dataclasses.field(default_factory=list)
    goals: list[Standing] = dataclasses.field(default_factory=list)
    ptxas: list[Assembler] = dataclasses.field(default_factory=list)  # Every one that any of its runs used.
    code_hash: CodeHash | None = None

    @property
    def faulty(self) -> list[Check]:
        return [check for check in self.checks if check.result in FAULTS]

    @property
    def left_out(self) -> list[Check]:
        return [check for check in self.checks if check.result == Result.LEFT_OUT]

    def check(self, stage: str, name: str) -> Check:
        return next(check for check in self.checks if (check.stage, check.name) == (stage, name))

    def put(self, check: Check) -> None:
        self.checks[self.checks.index(self.check(check.stage, check.name))] = check

    def keep(self, found: object) -> None:
        """Whatever a task measured."""
        match found:
            case Measurement():
                self.add(found)
            case Ceilings():
                self.ceilings = found
            case ABResult():
                self.variants.append(found)
            case Cost():
                self.costs.append(found)
            case ModelStep():
                self.model_step = found
            case BesideFa2():
                self.beside_fa2.append(found)
            case CodeHash():
                self.code_hash = found
            case list():
                self.ptxas += [each for each in found if each not in self.ptxas]

    def timings(self) -> Iterator[Timing]:
        yield from super().timings()
        yield from (cost.timing for cost in self.costs)
        yield from self.model_step.timings.values() if self.model_step else ()
        outcomes = [*(each.default for each in self.variants), *(each.ours for each in self.beside_fa2)]
        yield from (outcome.timing for outcome in outcomes if outcome.timing)
