"""Takes a program through the stages of compilation, each in a worker and only once.

A program is anything with `lower()` and a `card`, whose `repr` tells it from the others.
"""

import dataclasses
import functools
import re

from jax_attn._src.kernels.jax_private import installed
from tests.gate import cache, environments, ptx, watches, worker

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


@dataclasses.dataclass(frozen=True)
class Lowering:
    transfers: list
    shared_bytes: list

    @property
    def transfers_out_of_phase(self):
        return [ref for ref, in_phase in self.transfers if not in_phase]


@dataclasses.dataclass(frozen=True)
class Executable:
    text: str = dataclasses.field(repr=False)  # as XLA optimised it
    temporary_bytes: int
    aliased_bytes: int

    @property
    def launches(self):
        """Each step of the program that does work: one of our kernels by name, or else XLA's opcode."""
        entry = self.text.partition("\nENTRY ")[2].partition("\n}")[0]
        steps = re.findall(r"(?m)^ .*? = .*? ([a-z][a-z-]+)\((?:.*op_name=\S*/(paged_\w+)/mpmd_map)?", entry)
        return [kernel or opcode for opcode, kernel in steps if opcode not in _FREE]


def lowering(jax, program):
    """The cheapest stage. It checks layouts and shared memory."""
    return _stage(_lowering, jax, program)


def kernels(jax, program):
    return _stage(_kernels, jax, program)


def executable(jax, program):
    return _stage(_executable, jax, program)


def compile_in_turn(programs):
    """As a new process would. Runs in a worker."""
    installed.FIRST.clear()
    for each in programs:
        each.lower().compile({"xla_gpu_autotune_level": 0})


def _stage(function, jax, program):
    key = cache.key(_sources(), function.__name__, jax, program)
    return cache.remembered("program", key, lambda: worker.call(jax, function, program))


@functools.cache
def _sources():
    library = [
        path for kind in ("py", "json") for path in (environments.ROOT / "jax_attn").rglob(f"*.{kind}")
    ]
    gate = (environments.ROOT / f"tests/gate/{name}.py" for name in _MAKERS)
    return cache.key(*sorted(library), *gate)


_MAKERS = ("call", "devices", "kernel", "model", "program", "ptx", "training", "watches")


@functools.lru_cache(maxsize=1)
def _lowered(program):
    installed.FIRST.clear()  # The gate's own ptxas takes every card.
    with watches.transfers() as transfers, watches.shared_bytes() as shared_bytes:
        return program.lower(), Lowering(transfers, shared_bytes)


def _lowering(program):
    return _lowered(program)[1]


def _kernels(program):
    return list(dict.fromkeys(ptx.kernels(_lowered(program)[0], program.card)))


def _executable(program):
    compiled = _lowered(program)[0].compile({"xla_gpu_autotune_level": 0})
    memory = compiled.memory_analysis()
    return Executable(compiled.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes)
