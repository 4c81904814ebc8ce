"""The mask, and ALiBi's distances, on a tile of scores in registers."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.mask import Mask
from jax_attn._src.core.softmax import by_row
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.refs import Fragment, Index, PerRow


def masked(scores: Fragment, first_key: Index, position: PerRow, end_key: Index, mask: Mask) -> Fragment:
    """Puts -inf where a key is not seen. `position` may be a scalar for all rows."""
    of_register, of_thread = _columns(scores)
    seen = of_register < by_row(mask.end_key(position, end_key) - first_key, scores) - of_thread
    if mask.hides_earlier_keys:
        seen &= of_register >= by_row(mask.first_key(position) - first_key, scores) - of_thread
    return jnp.where(seen, scores, jnp.float32(-jnp.inf))


def distance(scores: Fragment, first_key: Index, position: PerRow) -> Fragment:
    """`position - key` for each score."""
    of_register, of_thread = _columns(scores)
    of_row = (by_row(position - first_key, scores) - of_thread).astype(jnp.float32)
    return of_row - of_register.astype(jnp.float32)


def _columns(scores: Fragment) -> tuple[Fragment, Fragment]:
    """Two terms that add up to each element's column.

    Bits 1 and 2 come from the thread and the rest from the register. With the thread's term moved into what
    the row shares, each element costs one operation with a constant.
    """
    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=fragments.MATRIX)
    return column & ~6, column & 6
