"""Counters and flags in global memory that nobody has to clear, so that they cost no launch.

XLA hands a kernel its scratch memory as the last user left it. So a counter is 64 bits: the count, under a
tag that is derived from the launch's id. A word without the tag counts as 0, and the last to arrive wipes it.
A replay of a CUDA graph, which may keep the id, then finds no tag, and an aborted launch leaves only its own.
Other data would have to match the tag's 56 bits by chance, or 48 for a counter of many arrivals.
An abort ends its CUDA context, so no launch meets the tags that a launch with its own id left behind.
A flag is raised while it holds the tag, and must be lowered before the launch ends.
"""

import jax.numpy as jnp

from jax_attn._src.kernels.jax_private.primitives import Pointer, asm
from jax_attn._src.kernels.ops.refs import Index, Predicate

BYTES = 8
FEW, MANY = 2**8 - 1, 2**16 - 1  # the most arrivals at a counter

# Odd, with the bits of the golden ratio. As the id goes up, the tag stays far from 0 and from common data.
_MIXER = 0x9E3779B97F4A7C15


def _tag(most: int) -> str:
    mixed = f"mov.u64 tag, %gridid; mad.lo.u64 tag, tag, {_MIXER}, {_MIXER};"
    return f"{mixed} shl.b64 tag, tag, {most.bit_length()};"


def prepare(counter: Pointer, most: int = FEW) -> None:
    """Each of those who will arrive must see to this first, early if it can: it takes two trips to L2."""
    # If the exchange fails, another block has just made it.
    asm(
        f"""{{
        .reg .b64 tag, found, difference; .reg .pred stale;
        {_tag(most)}
        ld.relaxed.gpu.global.b64 found, [$0];
        xor.b64 difference, found, tag; setp.gt.u64 stale, difference, {most};
        @stale atom.relaxed.gpu.global.cas.b64 found, [$0], found, tag;
        }}""",
        counter,
        writes=True,
    )


def arrive(counter: Pointer, arrivals: Index, leader: Predicate, most: int = FEW) -> Predicate:
    """Whether this is the last of `arrivals`, and so sees all that the others wrote before they arrived.

    Only the `leader` arrives. The others get False without a branch, as barriers stand on both sides.
    """
    return asm(
        f"""{{
        .reg .b64 found; .reg .b32 count;
        mov.b64 found, 0; @$3 atom.acq_rel.gpu.global.add.u64 found, [$1], 1;
        cvt.u32.u64 count, found; and.b32 count, count, {most}; add.u32 count, count, 1;
        setp.eq.and.u32 $0, count, $2, $3; mov.b64 found, 0;
        @$0 st.relaxed.gpu.global.b64 [$1], found;
        }}""",
        counter,
        arrivals,
        leader,
        results=[jnp.bool_],
        writes=True,
    )[0]


def raise_flag(flag: Pointer, leader: Predicate) -> None:
    """Whoever finds it raised sees what the `leader` saw. The others pass without a branch."""
    asm(f"{{ .reg .b64 tag; {_tag(0)} @$1 st.release.gpu.global.b64 [$0], tag; }}", flag, leader, writes=True)


def is_lowered(flag: Pointer) -> Predicate:
    look = "ld.acquire.gpu.global.b64 found, [$1]; setp.ne.u64 $0, found, tag;"
    return asm(f"{{ .reg .b64 tag, found; {_tag(0)} {look} }}", flag, results=[jnp.bool_])[0]


def lower_flag(flag: Pointer) -> None:
    asm("{ .reg .b64 zero; mov.b64 zero, 0; st.relaxed.gpu.global.b64 [$0], zero; }", flag, writes=True)
