"""Takes the stages in turn, and saves the record after every task."""

import collections
import contextlib
import dataclasses
import re
import time
from collections.abc import Sequence
from pathlib import Path

from bench._src import jobs, results
from bench._src.process.finding import Result, gist
from bench._src.process.supervisor import Supervisor
from bench._src.qualify import goals, plan, timed_cases
from bench._src.qualify.record import ABResult, BesideFa2, Check, Cost, ModelStep, Record
from bench._src.qualify.task import Stage
from bench._src.report import page, table
from bench._src.results import Ceilings, Measurement, Status
from bench._src.suites import Suite
from jax_attn._tools import cli

DEADLINE_S = 450  # Of the 480 promised. The rest is for ending the children and printing.


def qualify(
    out: Path, started: float, *, rehearsal: bool, published: Suite | None = None, only: Sequence[str] = ()
) -> cli.Exit:
    env = {"JAX_PLATFORMS": "cpu"} if rehearsal else {}
    with Supervisor(env) as supervisor:
        environment, backends = jobs.identify(supervisor)
        hopper = (
            not environment.on_gpu or supervisor.ask(jobs.is_hopper, plan.SMALL_LIMIT_S).value is not False
        )
    if not (environment.on_gpu or rehearsal):
        raise cli.BadInput(
            f"qualify needs a GPU and JAX sees only a {environment.platform}; --rehearse runs it on the CPU"
        )
    name = "rehearsal" if rehearsal else re.sub(r"[^a-z0-9]+", "-", environment.device_kind.lower())
    suites, memory = timed_cases.suites(published), environment.memory_bytes
    stages = plan.stages(plan.REHEARSAL if rehearsal else plan.GPU, suites, memory, hopper=hopper)
    if only:
        stages = _chosen(stages, only)
        name = "-".join([name, *(stage.name for stage in stages)])  # The whole record is kept.
    path, page_path = cli.claim(out, f"{name}.json", f"{name}.html")
    late = () if rehearsal else timed_cases.SLOW_TO_START
    record = Record(
        environment=environment,
        backends=[
            dataclasses.replace(each, obstacle="qualify has no time for it") if each.name in late else each
            for each in backends
        ],
        ceilings=None,
        suites=[suite.coverage(memory) for suite in suites],
        measurements=[],
        finished=False,
        rehearsal=rehearsal,
        checks=[Check(stage.name, task.name, task.kernel) for stage in stages for task in stage.tasks],
    )
    with supervisor:
        conduct(stages, record, supervisor, started + DEADLINE_S, path)
    show(record)
    page_path.write_text(page.render(record, None), "utf-8")
    print(f"Wrote {path} and {page_path} after {time.monotonic() - started:.0f} s")
    return exit_status(record)


def _chosen(stages: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    known = [stage.name for stage in stages]
    for name in (name for name in names if name not in known):
        raise cli.BadInput(f"--stages names {name!r}; on this device, choose from: {', '.join(known)}")
    return [stage for stage in stages if stage.name in names]


def conduct(
    stages: Sequence[Stage],
    record: Record,
    supervisor: Supervisor,
    deadline: float,
    path: Path,
) -> None:
    place = {(check.stage, check.name): i for i, check in enumerate(record.checks)}
    _save(record, path)
    for number, stage in enumerate(stages):
        # A late start shrinks every share alike, and an early finish widens those that follow.
        share = stage.seconds / sum(later.seconds for later in stages[number:])
        now = time.monotonic()
        findings = supervisor.each(stage.tasks, stage.children, now + share * (deadline - now))
        with contextlib.closing(findings):
            for task, finding, seconds in findings:
                check = Check(stage.name, task.name, task.kernel, finding.result, finding.detail, seconds)
                record.checks[place[stage.name, task.name]] = check
                match finding.value:
                    case Measurement():
                        record.add(finding.value)
                    case Ceilings():
                        record.ceilings = finding.value
                    case ABResult():
                        record.variants.append(finding.value)
                    case Cost():
                        record.costs.append(finding.value)
                    case ModelStep():
                        record.model_step = finding.value
                    case BesideFa2():
                        record.beside_fa2.append(finding.value)
                    case None if task.blank and finding.result in (Result.CRASHED, Result.HUNG):
                        fault = f"{finding.result}: {gist(finding.detail)}"
                        record.add(dataclasses.replace(task.blank, fault=fault))
                _save(record, path)
                cli.progress(f"{stage.name}: {task.name}: {finding.result} in {seconds:.0f} s")
        if not stage.hands_over:
            supervisor.dismiss()
    record.finished = True
    _save(record, path)


def _save(record: Record, path: Path) -> None:
    record.goals = goals.standings(record)
    results.save(record, path)


def show(record: Record) -> None:
    if record.measurements:
        print("The timing stage:")
        table.show(record)
    print(f"\nAll stages, on {record.environment.device_kind}:")
    stages = collections.defaultdict(list)
    for check in record.checks:
        stages[check.stage].append(check)
        if check.detail and (check.result != Result.PASSED or check.stage == "program"):
            print(f"{check.stage}: {check.name}: {check.result}: {gist(check.detail)}")
    for stage, own in stages.items():
        if left_out := [check.name for check in own if check.result == Result.LEFT_OUT]:
            print(f"{stage}: left out by the deadline: {', '.join(left_out)}")
    for stage, own in stages.items():
        counts = collections.Counter(check.result for check in own)
        print(f"{stage}: {', '.join(f'{counts[result]} {result}' for result in Result if counts[result])}")
    if record.variants:
        print("\nPlain variants, each beside the default:", *record.variants, sep="\n")
    if record.costs:
        lines = sorted(cost.among(record.costs) for cost in record.costs)
        print("\nWhat the options cost:", *lines, sep="\n")
    if record.model_step:
        print(f"\n{record.model_step}")
    if record.beside_fa2:
        print("\nThe kernels for compute capability 8.x, beside torch's FA2:", *record.beside_fa2, sep="\n")
    print(f"\nGoals, for an {goals.CARD}:", *record.goals, sep="\n")
    if record.rehearsal:
        print("This was a rehearsal on the CPU. It says nothing about any GPU.")


def exit_status(record: Record) -> cli.Exit:
    found = {check.result for check in record.checks}
    wrong_default = any(each.default.status == Status.WRONG for each in record.variants)
    if Result.FAILED in found or record.having(Status.WRONG) or wrong_default:
        return cli.Exit.MISMATCH
    if found & {Result.CRASHED, Result.HUNG}:
        return cli.Exit.OUR_FAULT
    if not any(check.name != "ceilings" and check.result == Result.PASSED for check in record.checks):
        raise cli.BadInput(f"no kernel ran on {record.environment.device_kind}; the record says why")
    return cli.Exit.SUCCESS
