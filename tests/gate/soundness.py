"""What the gate asks of every kernel, on any card."""

import os

import pytest

from jax_attn._tools import CARDS
from tests.gate import program
from tests.gate.assembler import assemble
from tests.gate.environments import ASSEMBLERS


def assemblies(jax, call, assembler):
    """By the kernel's name. A wide head's passes have one name, so the later ones get a suffix."""
    found = {}
    for kernel in program.kernels(jax, call):
        name = kernel.name if kernel.name not in found else f"{kernel.name}_{len(found)}"
        found[name] = assemble(kernel.ptx, assembler)
    return found


def assert_sound(jax, call, assembler):
    lowering, kernels = program.lowering(jax, call), assemblies(jax, call, assembler)
    assert lowering.transfers_out_of_phase == []
    assert max(lowering.shared_bytes) <= CARDS[call.card].shared_bytes
    assert kernels.keys() & {"paged_prefill", "paged_decode", "paged_mla", "paged_backward_q"}
    for name, assembly in kernels.items():
        where = f"{name} from ptxas {assembler}"
        assert assembly.operand_faults == [], where
        assert assembly.spilled_bytes == 0, where
        assert assembly.warnings == [], where
        assert name.startswith(("paged_combine", "paged_append", "paged_plan")) or assembly.matmul_loops, (
            where
        )
    return kernels


def assemblers_in_turn(index):
    """The newest, which pip installs, and one of the others. With all, the samples take twice as long."""
    *older, newest = ASSEMBLERS
    return ASSEMBLERS if os.environ.get("GATE_EVERY_ASSEMBLER") else (older[index % len(older)], newest)


def sampled(*values, quick):
    """Parameters that `make test` runs only if they are `quick`."""
    names = ("+".join(value) if isinstance(value, list | tuple) else str(value) for value in values)
    return pytest.param(*values, marks=() if quick else pytest.mark.full, id="-".join(names))
