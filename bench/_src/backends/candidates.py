"""The kernels under a tuning that differs from the card's table. All of it runs in a child process."""

import dataclasses
from collections.abc import Mapping

import jax

from bench._src import backends
from bench._src.results import Outcome
from bench._src.shape import Shape
from bench._src.timing.measure import measure
from jax_attn._tools import CARDS, Candidate, Target, tuning
from parity._tools import bridge

type Values = Mapping[str, int]  # Fields of a kernel's entry in the table.


def table_name() -> str:
    """Of the table that the kernels read here. On a CPU that is the interpreter's."""
    device = jax.devices()[0]
    if device.platform != "gpu":
        return CARDS["H100"].table
    return Target.of(device).table


def changed(kernel: str, changes: Values, head_dim: int) -> Candidate:
    tuned = tuning.look_up(table_name(), head_dim)
    entry = dataclasses.replace(getattr(tuned, kernel), **changes)
    interpret = bridge.default_device() != "cuda"
    return Candidate(interpret=interpret, tuning=dataclasses.replace(tuned, **{kernel: entry}))


def compare(case: Shape, kernel: str, *entries: Values) -> list[Outcome]:
    """Checks each on the same inputs, and times in turns those that were right."""
    tunings = [
        backends.ours(f"tuning {number}", changed(kernel, changes, case.head_dim))
        for number, changes in enumerate(entries, 1)
    ]
    return list(measure(case, tunings, bridge.default_device()).values())
