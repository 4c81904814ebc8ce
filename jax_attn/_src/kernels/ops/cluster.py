"""Between the blocks of a cluster, from compute capability 9.0 on."""

import jax.numpy as jnp

from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index


def rank() -> Index:
    return asm("mov.u32 $0, %cluster_ctarank;", results=[jnp.int32], pure=True)[0]


def in_block(rank: Index, address: SmemAddress) -> SmemAddress:
    """The same place in that block's shared memory."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, results=[jnp.int32], pure=True)[0]


def store(address: SmemAddress, word: Index) -> None:
    asm("st.shared::cluster.b32 [$0], $1;", address, word)


def sync() -> None:
    """Of all their threads. It orders their memory accesses too."""
    asm("barrier.cluster.arrive; barrier.cluster.wait;")
