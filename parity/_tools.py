"""All that `bench` may use beyond the public names. It is not public, and may change. It imports torch."""

from parity._src import bridge, rule, runner
from parity._src.cases import workloads
from parity._src.cases.case import Case, Inputs
from parity._src.cases.suites import SUITES, all_cases
from parity._src.cases.workloads import Size

__all__ = ["SUITES", "Case", "Inputs", "Size", "all_cases", "bridge", "rule", "runner", "workloads"]
