"""Runs jobs one at a time in a child process, which a deadline can end even inside a kernel or a compiler."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from bench._src import jobs
from bench._src.child import Child
from bench._src.finding import Finding, Result, gist
from bench._src.results import Entrant, Environment
from jax_attn._tools import BadInput

START_LIMIT_S = 120
JOBS_PER_CHILD = 256  # Compiled programs, and the memory that JAX has claimed, go only with their process.


class Worker:
    def __init__(self, env: Mapping[str, str] = MappingProxyType({})) -> None:
        self._env = env
        self._child: Child | None = None
        self._jobs = 0

    def ask(self, job: Callable[[], Finding], limit_s: float) -> Finding:
        self._child = child = self._child or Child(self._env)
        self._jobs += 1
        child.start(job)
        finding = child.finding(limit_s) or Finding(
            Result.HUNG, f"no answer in {limit_s:.0f} s\n{child.output()}"
        )
        if finding.result != Result.PASSED or self._jobs % JOBS_PER_CHILD == 0:
            self.close()  # After a CUDA error, every later call in a process fails.
        return finding

    def identify(self) -> tuple[Environment, list[Entrant]]:
        finding = self.ask(jobs.identify, START_LIMIT_S)
        if finding.result != Result.PASSED:
            raise BadInput(f"the device cannot be used: {gist(finding.detail)}")
        return finding.value

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()
