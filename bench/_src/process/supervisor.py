"""Runs jobs in child processes, which a time limit can end even inside a kernel or a compiler."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from types import MappingProxyType

from bench._src.process.child import Child
from bench._src.process.finding import Finding, Result

POLL_S = 0.02
JOBS_PER_CHILD = 256  # Compiled programs, and the memory that JAX has claimed, go only with their process.


@dataclasses.dataclass(frozen=True)
class Job:
    run: Callable[[], Finding]  # It is pickled on its way to the child.
    limit_s: float  # Beyond this it has hung. It includes compilation, and perhaps a child's start-up.


class Supervisor:
    """A child serves one job after another until it crashes, hangs or is dismissed."""

    def __init__(self, env: Mapping[str, str] = MappingProxyType({})) -> None:
        self._env = env
        self._idle: list[Child] = []

    def ask(self, run: Callable[[], Finding], limit_s: float) -> Finding:
        ((_, finding, _),) = self.each([Job(run, limit_s)])
        return finding

    def each[J: Job](self, jobs: Iterable[J], children: int = 1) -> Generator[tuple[J, Finding, float]]:
        """Yields each job with its finding and its seconds. It takes a job only when it can start it."""
        waiting = iter(jobs)
        running: dict[Child, tuple[J, float]] = {}
        try:
            while True:
                while len(running) < children and (job := next(waiting, None)):
                    child = self._idle.pop() if self._idle else Child(self._env)
                    running[child] = job, time.monotonic()
                    child.start(job.run)
                if not running:
                    return
                for child, (job, started) in list(running.items()):
                    finding, seconds = child.finding(POLL_S), time.monotonic() - started
                    if not finding and seconds > job.limit_s:
                        finding = Finding(Result.HUNG, f"no answer in {job.limit_s:.3g} s\n{child.output()}")
                    if finding:
                        del running[child]
                        yield job, self._release(child, finding), seconds
        finally:
            for child in running:
                child.close()

    def dismiss(self) -> None:
        """Ends the idle children, which frees the device memory that they hold."""
        while self._idle:
            self._idle.pop().close()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def _release(self, child: Child, finding: Finding) -> Finding:
        fault = finding.result in (Result.CRASHED, Result.HUNG)
        if fault or child.jobs >= JOBS_PER_CHILD:  # After a CUDA error, every later call in a process fails.
            child.close()
        else:
            self._idle.append(child)
        return dataclasses.replace(finding, value=child.interim) if fault and not finding.value else finding
