"""A record in the terminal, with the faults last, where the eye lands."""

import collections

from bench._src.process.finding import Result, gist
from bench._src.qualify import goals
from bench._src.qualify.record import Record
from bench._src.qualify.task import PROVENANCE
from bench._src.report import summary, table

NAMED = 6  # Of the tasks that a stage left out for one reason. The record has all.


def show(record: Record) -> None:
    if record.measurements:
        print("The timing stage:")
        table.show(record)
    if record.variants:
        print("\nPlain variants, each beside the default:", *record.variants, sep="\n")
    if record.costs:
        print(
            "\nWhat the options cost:", *sorted(cost.among(record.costs) for cost in record.costs), sep="\n"
        )
    if record.model_step:
        print(f"\n{record.model_step}")
    if record.beside_fa2:
        print("\nThe kernels for compute capability 8.x, beside torch's FA2:", *record.beside_fa2, sep="\n")
    print(f"\nGoals, for the {goals.CARD} unless they name another card:", *record.goals, sep="\n")
    if clock := summary.fallback_clock(record):
        print(clock)
    print(f"\nAll stages, on {record.environment.device_kind}:")
    _checks(record)
    if record.rehearsal:
        print("This was a rehearsal on the CPU. It says nothing about any GPU.")


def _checks(record: Record) -> None:
    counts: dict[str, collections.Counter[Result]] = collections.defaultdict(collections.Counter)
    by_kernel: dict[str, collections.Counter[Result]] = collections.defaultdict(collections.Counter)
    left_out = collections.defaultdict(list)
    for check in record.checks:
        counts[check.stage][check.result] += 1
        if check.ran:
            by_kernel[f"run by {check.ran}"][check.result] += 1
        if check.result == Result.LEFT_OUT:
            left_out[check.stage, check.detail or "the run was interrupted"].append(check.name)
        elif check not in record.faulty and (
            check.result != Result.PASSED or check.stage in ("program", PROVENANCE)
        ):
            print(check)
    for (stage, reason), names in left_out.items():
        more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
        print(f"{stage}: left out, as {gist(reason)}: {', '.join(names[:NAMED])}{more}")
    for stage, own in (counts | by_kernel).items():
        print(f"{stage}: {', '.join(f'{own[result]} {result}' for result in Result if own[result])}")
    if record.faulty:
        print("\nFaults:", *record.faulty, sep="\n")
    if left_out:
        print("The same command continues this record.")
