"""All that `bench` may use beyond the public names. It is not public, and may change. It imports torch."""

from parity._src import bridge, rule, runner, workloads
from parity._src.case import Case, Inputs
from parity._src.suites import SUITES, all_cases

__all__ = ["SUITES", "Case", "Inputs", "all_cases", "bridge", "rule", "runner", "workloads"]
