"""Plans a qualification, or continues an earlier one, and gives its verdict."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from bench._src import archive, jobs, results
from bench._src.process.finding import Result, gist
from bench._src.process.supervisor import Supervisor
from bench._src.qualify import code_hash, plan, summary, timed_cases
from bench._src.qualify.record import Check, Record
from bench._src.qualify.schedule import Schedule
from bench._src.qualify.task import PROVENANCE, Batch
from bench._src.report import page
from bench._src.results import Status
from bench._src.suites import Suite
from jax_attn._tools import cli


def qualify(
    out: Path, deadline: float, *, rehearsal: bool, published: Suite | None = None, only: Sequence[str] = ()
) -> cli.Exit:
    """`deadline` is a reading of `time.monotonic`."""
    with Supervisor({"JAX_PLATFORMS": "cpu"} if rehearsal else {}) as supervisor:
        environment, backends = jobs.identify(supervisor)
        if not (environment.on_gpu or rehearsal):
            raise cli.BadInput(
                f"qualify needs a GPU and JAX sees only a {environment.platform}; "
                "--rehearse runs it on the CPU"
            )
        card = jobs.card(supervisor) if environment.on_gpu else plan.REHEARSED_CARD
        suites, memory = timed_cases.suites(published), environment.memory_bytes
        batches, chosen = _chosen(
            plan.batches(plan.REHEARSAL if rehearsal else plan.GPU, suites, memory, card), only
        )
        device = "rehearsal" if rehearsal else re.sub(r"[^a-z0-9]+", "-", environment.device_kind.lower())
        name = "-".join([device, *chosen])  # The whole record is kept.
        path, page_path = cli.claim(out, f"{name}.json", f"{name}.html")
        late = () if rehearsal else timed_cases.SLOW_TO_START
        fresh = Record(
            environment=environment,
            backends=[
                dataclasses.replace(each, obstacle="qualify has no time for it")
                if each.name in late
                else each
                for each in backends
            ],
            ceilings=None,
            suites=[suite.coverage(memory) for suite in suites],
            measurements=[],
            finished=False,
            rehearsal=rehearsal,
            checks=[Check(task.stage, task.name, task.kernel) for batch in batches for task in batch.tasks],
        )
        with archive.sole_writer(path):
            record = _continued(path, fresh)
            try:
                Schedule(record, path, deadline).run(batches, supervisor)
            finally:
                supervisor.dismiss()
                summary.show(record)
    page_path.write_text(page.render(record, None), "utf-8")
    print(f"Wrote {path} and {page_path}")
    return exit_status(record)


def _chosen(batches: Sequence[Batch], names: Sequence[str]) -> tuple[Sequence[Batch], list[str]]:
    """The batches with only those stages' tasks, and the names in the plan's order."""
    stages = dict.fromkeys(task.stage for batch in batches for task in batch.tasks)
    # A rehearsal has no task for some stages, and they can still be named.
    known = [name for name in plan.STAGES if name in stages or name in plan.NOT_REHEARSED]
    for name in (name for name in names if name not in known):
        raise cli.BadInput(f"--stages names {name!r}; on this device, choose from: {', '.join(known)}")
    kept = (*names, PROVENANCE) if names else stages
    batches = [dataclasses.replace(b, tasks=[t for t in b.tasks if t.stage in kept]) for b in batches]
    return batches, [name for name in known if name in names]


def _continued(path: Path, fresh: Record) -> Record:
    """The record in that file if it has tasks left and belongs with this run. Otherwise it is archived."""
    if not path.exists():
        return fresh
    try:
        old = results.reload(path, Record)
    except cli.BadInput as error:
        obstacle = str(error)
    else:
        if not (obstacle := _obstacle(old, fresh)):
            # The assembler is looked up on every run, because the PATH may have changed.
            for check in old.checks:
                if (check.stage, check.name) == (PROVENANCE, "ptxas"):
                    old.put(Check(check.stage, check.name, None))
            cli.progress(f"Continuing {path}, which has {len(old.left_out):,} tasks left")
            return dataclasses.replace(old, finished=False)
    cli.progress(f"Starting afresh: {gist(obstacle)}")
    archive.keep(path, path.parent)
    return fresh


def _obstacle(old: Record, fresh: Record) -> str:
    if old.finished and not old.left_out:
        return "the earlier record is whole"
    changed = old.differences(fresh)
    if [(each.stage, each.name) for each in old.checks] != [(each.stage, each.name) for each in fresh.checks]:
        changed.append("tasks")
    # The hash covers only some calls, and an edit after a fault may be the fix for another.
    if (
        changed == [results.SOURCES]
        and not old.faulty
        and old.code_hash
        and not code_hash.changed(old.code_hash)
    ):
        return ""
    return f"the earlier record was made with other {' and '.join(changed)}" if changed else ""


def exit_status(record: Record) -> cli.Exit:
    found = {check.result for check in record.checks}
    wrong_default = any(each.default.status == Status.WRONG for each in record.variants)
    if Result.FAILED in found or record.having(Status.WRONG) or wrong_default:
        return cli.Exit.MISMATCH
    if record.faulty:
        return cli.Exit.OUR_FAULT
    ran = (check for check in record.checks if check.stage != PROVENANCE and check.name != "ceilings")
    if not any(check.result == Result.PASSED for check in ran):
        raise cli.BadInput(f"no kernel ran on {record.environment.device_kind}; the record says why")
    return cli.Exit.SUCCESS
