"""Which ptxas assembles the kernels. One on the PATH comes before pip's, and only XLA's log says so."""

import dataclasses
import re

from bench._src.process import python
from bench._src.process.finding import Finding, Result

LOGGING = {
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "subprocess_compilation=2",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
USED = re.compile(r"Using (.*\bptxas) with version (\S+)")


@dataclasses.dataclass(frozen=True)
class Assembler:
    path: str
    version: str


def find() -> Finding:
    """The log's level is read once, so this takes a process of its own."""
    return from_log(python.output(python.command(__name__), LOGGING))


def from_log(log: str) -> Finding:
    used = [Assembler(*each) for each in dict.fromkeys(USED.findall(log))]
    if not used:
        return Finding(Result.NOT_RUN, f"XLA's log names no ptxas\n{log[-2000:]}")
    return Finding(Result.PASSED, ", ".join(f"{each.path}, version {each.version}" for each in used), used)


if __name__ == "__main__":
    from bench._src.qualify import code_hash
    from jax_attn import Pallas

    code_hash.CALLS["decode"].traced(Pallas()).lower().compile()
