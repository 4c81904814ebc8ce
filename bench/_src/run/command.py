"""`attn-bench run`."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path

from bench._src import archive, jobs, report, results
from bench._src.process.finding import Result
from bench._src.process.supervisor import Supervisor
from bench._src.results import Measurement, Results
from bench._src.run import resuming
from bench._src.shape import Shape
from bench._src.suites import Suite, built_in, sampling, sizing
from bench._src.timing import partial
from jax_attn._tools import cli

HANG_S = 900  # FlashInfer alone can compile for minutes.
SHORT_STEPS, SHORT_OTHERS = 33, 5
SHORT_CPU_S, SHORT_GPU_S = 70, 240

type Queue = list[tuple[Suite, Shape]]


@dataclasses.dataclass(frozen=True)
class Plan:
    suites: Sequence[Suite]
    queue: Queue
    budget_s: float
    cpu_s: float  # A CPU scales a case down until it should take about this long.

    @classmethod
    def whole(cls, suite: Suite, memory: int, budget_s: float | None) -> "Plan":
        queue = [(suite, case) for case in suite.in_order(memory)]
        budget_s = budget_s or math.inf
        return cls([suite], queue, budget_s, min(60, max(1, budget_s / 2 / min(10, len(suite.cases)))))

    @classmethod
    def short(cls, on_gpu: bool, memory: int, budget_s: float | None) -> "Plan":
        steps, *others = suites = [
            built_in.kvcache_steps(),
            built_in.decode_grid(),
            built_in.prefill_grid(),
            built_in.flashinfer_prefill(),
            *([] if on_gpu else [built_in.interpreted()]),
        ]
        quotas = [(steps, SHORT_STEPS), *((suite, SHORT_OTHERS) for suite in others)]
        queue = sampling.interleave(
            [(each, case) for case in each.in_order(memory)[:n]] for each, n in quotas
        )
        return cls(suites, queue, budget_s or (SHORT_GPU_S if on_gpu else SHORT_CPU_S), cpu_s=1)


def run(suite: Suite | None, out: Path, *, budget_s: float | None = None, resume: bool = False) -> cli.Exit:
    """Without a suite, a short sample of each that needs no file."""
    path, *_ = cli.claim(out, "results.json", resuming.PREVIOUS, *report.FILES)
    with archive.sole_writer(path), Supervisor() as supervisor:
        environment, backends = jobs.identify(supervisor)
        memory = environment.memory_bytes
        plan = (
            Plan.whole(suite, memory, budget_s) if suite else Plan.short(environment.on_gpu, memory, budget_s)
        )
        fresh = Results(
            environment, backends, None, [each.coverage(memory) for each in plan.suites], [], False
        )
        found = resuming.continued(fresh, path, required=resume)
        try:
            found.ceilings = found.ceilings or supervisor.ask(jobs.ceilings, HANG_S).value
            _measure(plan, supervisor, found, path)
            found.finished = True
        finally:
            results.save(found, path)
            supervisor.dismiss()
            report.publish(found, out)
            print(f"Wrote {path}, and {' and '.join(report.FILES)} beside it")
            if not found.finished:
                print("The same command continues this run.")
    return report.exit_status(found)


def _measure(plan: Plan, supervisor: Supervisor, found: Results, path: Path) -> None:
    done = {(each.suite, each.case.name) for each in found.measurements}
    queue = [(suite, case) for suite, case in plan.queue if (suite.name, case.name) not in done]
    save, started = resuming.Checkpoints(found, path), time.monotonic()
    for number, (suite, listed) in enumerate(queue, 1):
        elapsed = time.monotonic() - started
        left_s = math.inf if number == 1 else plan.budget_s - elapsed  # Any budget measures something.
        if left_s <= 0:
            return
        case, scaled = (listed, "") if found.environment.on_gpu else sizing.scaled(listed, plan.cpu_s)
        cli.progress(
            f"{elapsed:4.0f} s  {number}/{len(queue)}  {suite.name}: {case.name}{scaled and ' (scaled)'}"
        )
        job = functools.partial(
            jobs.outcomes, case, interpret=suite.interpret, guarded=found.environment.on_gpu
        )
        finding = supervisor.ask(job, min(left_s, HANG_S))
        if finding.result == Result.HUNG and left_s <= HANG_S:
            cli.progress(f"The budget ran out during {case.name}, which is left out")
            return
        if finding.result != Result.PASSED:
            cli.progress(finding.detail)
        found.add(partial.measurement(Measurement(suite.name, case, {}, scaled), finding))
        save()
