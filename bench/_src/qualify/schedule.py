"""Runs the tasks that a record still lacks, in order, and saves it after each."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench._src import results
from bench._src.process.finding import Finding, Result
from bench._src.process.supervisor import Supervisor
from bench._src.qualify import goals, timed_cases
from bench._src.qualify.record import Check, Record
from bench._src.qualify.task import PROVENANCE, Batch, Task
from jax_attn._tools import cli

ENOUGH_HANGS = 2


@dataclasses.dataclass
class Schedule:
    record: Record
    path: Path
    deadline: float
    started: bool = False  # Whether any check has been, in this run.
    tally: collections.Counter[tuple[str | None, Result]] = dataclasses.field(
        default_factory=collections.Counter
    )

    def run(self, batches: Sequence[Batch], supervisor: Supervisor) -> None:
        self._save()
        for batch in batches:
            with contextlib.closing(supervisor.each(self._due(batch), batch.children)) as findings:
                for task, finding, seconds in findings:
                    self._take(task, finding, seconds)
            if not batch.hands_over:
                supervisor.dismiss()
        self.record.finished = True
        self._save()

    def _due(self, batch: Batch) -> Iterator[Task]:
        """Decides on each task at the moment when it could start."""
        for task in batch.tasks:
            if self.record.check(task.stage, task.name).result != Result.LEFT_OUT:
                continue
            if reason := self._obstacle(task):
                self.record.put(Check(task.stage, task.name, task.kernel, detail=reason))
                continue
            self.started |= task.stage != PROVENANCE
            if task.blank and (peers := timed_cases.peers_that_crashed(self.record)):
                on_gpu = not self.record.rehearsal
                run = functools.partial(timed_cases.outcomes, task.blank, on_gpu=on_gpu, crashed=peers)
                task = dataclasses.replace(task, run=run)
            yield task

    def _obstacle(self, task: Task) -> str | None:
        # A task that the deadline had to end could be a hang or not, so none is started that it could end.
        if self.started and time.monotonic() + task.limit_s > self.deadline:
            return "the deadline came first"
        hung, passed = (self.tally[_evidence_for(task), result] for result in (Result.HUNG, Result.PASSED))
        if _evidence_for(task) and hung >= ENOUGH_HANGS and hung > passed:  # The time is better spent.
            return f"{task.kernel} hung in most of its tasks"
        return None

    def _take(self, task: Task, finding: Finding, seconds: float) -> None:
        if task.blank:
            finding = timed_cases.judge(task.blank, finding, on_gpu=not self.record.rehearsal)
        if task.kernel and finding.kernel:  # The plan could only foresee it.
            task = dataclasses.replace(task, kernel=_kind(finding.kernel))
        self.record.put(
            Check(task.stage, task.name, task.kernel, finding.result, finding.detail, seconds, finding.kernel)
        )
        self.record.keep(finding.value)
        self.tally[_evidence_for(task), finding.result] += 1
        self._save()
        cli.progress(f"{task.stage}: {task.name}: {finding.result} in {seconds:.0f} s")

    def _save(self) -> None:
        self.record.goals = goals.standings(self.record)
        results.save(self.record, self.path)


def _kind(kernel: str) -> str | None:
    return None if kernel == "xla" else f"paged_{kernel.partition('_')[0]}"


def _evidence_for(task: Task) -> str | None:
    """A plain variant can pass where the default hangs."""
    return None if task.stage == "variants" else task.kernel
