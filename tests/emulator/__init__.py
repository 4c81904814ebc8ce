"""Executes the PTX of Mosaic GPU kernels on a CPU, behind an ordinary jitted call. See docs/emulator.md.

From a test, through a worker that has the CUDA plugin:

    launches = emulator.check(case, "A100", seed=3)  # a parity Case must pass the rule
    result, launches = emulator.run_case(case, "H100", jax="0.11.2", num_sms=4, tuned={"decode": {...}})
    value, launches = emulator.call(function, *args, gpu="L40S")  # any function

In a process that has the plugin itself, such as `JAX_PLATFORMS=cpu .venv-gate/0.12.1/bin/python`:

    from tests.emulator.lowering import emulated

    with emulated(gpu="H100", seed=0) as launches:
        jax.jit(f)(...)  # f passes implementation=Pallas(gpu="H100")

Each takes the keywords of `session.Settings`, and raises a `Fault`. `launch.Launch` holds the counts.
`python -m tests.emulator --help` runs one case from the command line.
"""

from tests.emulator.cases import call, check, run_case
from tests.emulator.faults import Fault

__all__ = ["Fault", "call", "check", "run_case"]
