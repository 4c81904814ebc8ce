"""The kernels under a tuning that differs from the card's table. All of it runs in a child process."""

from collections.abc import Mapping

import jax

from bench._src import backends
from bench._src.results import Outcome
from bench._src.shape import Shape
from bench._src.timing.measure import measure
from jax_attn import Pallas
from jax_attn._tools import CARDS, Candidate, Target, kernel_name, tuning
from parity._tools import bridge

type Values = Mapping[str, int]  # Fields of a kernel's entry in the table.


def table_name() -> str:
    """Of the table that the kernels read here. On a CPU that is the interpreter's."""
    device = jax.devices()[0]
    if device.platform != "gpu":
        return CARDS["H100"].table
    return Target.of(device).table


def serving(card: str, case: Shape) -> str:
    """By the case's sizes alone."""
    array = jax.ShapeDtypeStruct
    q = array((sum(case.q_lens), case.q_heads, case.head_dim), case.dtype)
    pool = array((1, case.page_size, case.kv_heads, case.head_dim), case.dtype)
    shapes = (case.batch, 1), (case.batch,), *[(case.batch + 1,)] * (not case.decode)
    metadata = [array(shape, "int32") for shape in shapes]
    return kernel_name((q, (pool, pool), (), metadata), {}, implementation=Pallas(gpu=card))


def changed(entry: str, changes: Values, head_dim: int) -> Candidate:
    tuned = tuning.look_up(table_name(), head_dim).changed(entry, dict(changes))
    return Candidate(interpret=bridge.default_device() != "cuda", tuning=tuned)


def compare(case: Shape, entry: str, *entries: Values) -> list[Outcome]:
    """Checks each on the same inputs, and times in turns those that were right."""
    tunings = [
        backends.ours(f"tuning {number}", changed(entry, changes, case.head_dim))
        for number, changes in enumerate(entries, 1)
    ]
    return list(measure(case, tunings, bridge.default_device()).values())
