"""XLA's command buffers, which are CUDA graphs: the option that makes them, and how to see that it did."""

import re
import tempfile
from pathlib import Path

import jax

# Left alone, XLA captures only runs of five launches or more, and a decode step has one or two.
OPTIONS = {"xla_gpu_graph_min_graph_size": 1}
FLAGS = " ".join(f"--{name}={value}" for name, value in OPTIONS.items())

THUNK = re.compile(r"^( *)\d+: (k\w+)", re.MULTILINE)


def dumped_thunks(lowered: jax.stages.Lowered) -> str:
    """Compiles a program, and gives XLA's listing of the steps that it would launch. A CPU has none."""
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder})
        # The second listing exists only if a pass, such as the one that makes command buffers, changed it.
        listings = sorted(Path(folder).glob("*.thunk_sequence*.txt"))
        return listings[-1].read_text("utf-8") if listings else ""


def captured(thunks: str) -> list[bool]:
    """For each custom call in a listing, whether it lies in a command buffer. Our kernels are such calls."""
    calls, outermost = [], ""
    for indent, kind in THUNK.findall(thunks):
        outermost = outermost if indent else kind
        if kind == "kCustomCall":
            calls.append(outermost == "kCommandBuffer")
    return calls
