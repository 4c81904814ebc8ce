"""From the products' registers straight to the output or to a partial. No other warp has these rows."""

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import rem
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.combine import Combine
from jax_attn._src.kernels.common.convert import VECTOR, VECTORS_APART
from jax_attn._src.kernels.common.epilogue import Output
from jax_attn._src.kernels.common.ptx import Real
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.refs import Index


def store_row(output: Output, combine: Combine | None, row: Index, left: int, state: RowState) -> None:
    """`state` has channels 2t and 2t + 1 of every 8 from `left` on.

    Neighbouring lanes trade halves. Each then has four in a row, and a store fills whole sectors of 32 bytes.
    """
    t, whole = rem(output.thread, 4), len(state.acc) // VECTOR * VECTOR
    odd = rem(t, 2) == 1
    channel = left + jnp.where(odd, 2 * t + 6, 2 * t)

    def traded(four: list[Real]) -> list[Real]:
        pairs = list(zip(four[:2], four[-2:], strict=True))
        got = [ptx.shuffle_xor(jnp.where(odd, low, high), 1) for low, high in pairs]
        first = [jnp.where(odd, x, low) for x, (low, _) in zip(got, pairs, strict=True)]
        return first + [jnp.where(odd, high, x) for x, (_, high) in zip(got, pairs, strict=True)]

    acc = [x for at in range(0, len(state.acc), VECTOR) for x in traded(state.acc[at : at + VECTOR])]
    live, head, tail = output.rows.has_query(row), acc[:whole], acc[whole:]
    if head:
        pl.when(live)(lambda: output.send(combine, row, channel, dataclasses.replace(state, acc=head)))
    if tail:  # of 8 channels
        last = channel + whole // VECTOR * VECTORS_APART
        pl.when(live & ~odd)(lambda: output.send(combine, row, last, dataclasses.replace(state, acc=tail)))
