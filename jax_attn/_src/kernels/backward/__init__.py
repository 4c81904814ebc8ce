"""The backward pass on any card: a launch for dq, and one for dk and dv, or two if the head is wide.

Each gradient's vector is summed by one block, in a fixed order. That takes seven products for a pair of
tiles, where atomics would take five. The products are `wgmma` on Hopper and `mma` elsewhere.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core import kv_format
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import MAX_POSITION
from jax_attn._src.core.softmax import LOG2_E
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.kernels.backward import plan
from jax_attn._src.kernels.backward.blocks import Inputs, Thread
from jax_attn._src.kernels.backward.config import Config, launches_for_keys
from jax_attn._src.kernels.backward.plan import Sights
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index

_MAX_HEAD_DIM = 256
_HUGE = 2.0**20  # an LSE
_WAVES = 2  # With fewer tiles of keys than so many for each SM, several blocks share a tile's queries.
_MIN_STEPS_PER_SPLIT, _MAX_SPLITS = 8, 16


def refusal(call: Call, card: Target) -> str | None:
    """What they need beyond what every forward kernel does, to follow "the Pallas kernels need"."""
    cache, meta = call.cache, call.meta
    widths, keys = (cache.head_dim, cache.v_head_dim), meta.batch * meta.max_pages * cache.page_size
    shared = max(Config.of(call, card, sums).shared_bytes for sums in ("q", *launches_for_keys(call)))
    limits = {
        "a GPU, because the interpreter cannot run them": not card.interpret,
        f"a pool of 16 bits, and k_cache has dtype {cache.dtype}": not kv_format.is_quantised(cache.dtype),
        f"a head_dim of at most {_MAX_HEAD_DIM}, and K and V have {widths}": max(widths) <= _MAX_HEAD_DIM,
        "a call without tree_mask or topk_indices": meta.tree is None and meta.topk is None,
        "a page_table with rows, without page_starts": meta.is_packed or meta.entries.page_start is None,
        f"a page_table for at most {2 * MAX_POSITION} tokens in all": meta.is_packed
        or keys <= 2 * MAX_POSITION,
        f"{shared:,} bytes of shared memory, and the {card.name} has {card.shared_bytes:,}": (
            shared <= card.shared_bytes
        ),
    }
    return next((f"{need}, for a gradient" for need, met in limits.items() if not met), None)


def splits(call: Call, card: Target) -> int:
    """How many blocks share the queries of a tile of keys."""
    cache, config = call.cache, Config.of(call, card, launches_for_keys(call)[0])
    tiles = -(-cache.num_pages * cache.page_size // config.resident) * cache.kv_heads
    steps = len(call.q) * call.group // config.step
    most = min(_WAVES * card.num_sms // tiles, steps // _MIN_STEPS_PER_SPLIT, _MAX_SPLITS)
    return 1 if call.batch_invariant else max(most, 1)


def gradients(given: Backward, card: Target, splits: int) -> Gradients:
    call, found = given.call, {}
    given, sights = dataclasses.replace(given, d_out=given.d_out.astype(call.q.dtype)), Sights.of(call)
    huge = jnp.any(jnp.isfinite(given.lse) & (jnp.abs(given.lse) > _HUGE))
    inputs = Inputs(call, given.d_out, _records(given, sights), huge.astype(jnp.int32)[None])
    if given.of_q:
        found["q"] = _of_queries(inputs, sights, Config.of(call, card, "q"))
    for sums in launches_for_keys(call) if given.of_pools else ():
        found |= _of_keys(inputs, sights, Config.of(call, card, sums), splits, given.part_dtype)
    return Gradients(**found)


def _records(given: Backward, sights: Sights) -> Array:
    """In the order of `config.FIELDS`."""
    delta, params = given.delta, given.call.params
    offset = jnp.where(jnp.isfinite(delta), given.lse * -LOG2_E, jnp.nan)
    fields = [offset, delta, sights.first[:, None], sights.end[:, None]]
    if params.slopes is not None:
        head = jnp.arange(delta.shape[1], dtype=jnp.int32)[None]
        fields += [sights.position[:, None], params.slope(sights.seq[:, None], head)]
    return jnp.stack(
        [jnp.broadcast_to(lax.bitcast_convert_type(x, jnp.int32), delta.shape) for x in fields], -1
    )


def _of_queries(inputs: Inputs, sights: Sights, config: Config) -> Array:
    def body(thread: Thread, number: Index, tiles: plan.QueryTiles, dq: Any) -> None:
        thread.of_queries(tiles, number, dq)

    q = inputs.call.q
    tiles = plan.of_queries(inputs.call, sights, config.resident, config.step)
    return _launch(
        body, config, len(tiles.first_row), inputs, tiles, (jax.ShapeDtypeStruct(q.shape, q.dtype),)
    )[0]


def _of_keys(inputs: Inputs, sights: Sights, config: Config, splits: int, dtype: Any) -> dict[str, Array]:
    call, cache = inputs.call, inputs.call.cache
    if call.meta.is_packed:
        tiles, visits = plan.of_packed_keys(call, sights, config.resident, config.step)
    else:
        tiles, visits, table = plan.of_paged_keys(call, sights, config.resident, config.step)
        call = dataclasses.replace(call, meta=dataclasses.replace(call.meta, page_table=table))
    shape, stored = (
        (splits, cache.num_pages, cache.page_size, cache.kv_heads),
        jnp.float32 if splits > 1 else dtype,
    )
    refs = kernel_refs(
        {name: jnp.zeros((*shape, config.widths[name == "v"]), stored) for name in config.sums}
    )

    def body(thread: Thread, number: Index, work: tuple[plan.KeyTiles, plan.Visits]) -> None:
        thread.of_keys(*work, div(number, splits), rem(number, splits), refs)

    _launch(
        body, config, len(tiles.first_key) * splits, dataclasses.replace(inputs, call=call), (tiles, visits)
    )
    parts = {name: jax.freeze(ref) for name, ref in refs.items()}
    return {name: x.sum(axis=0).astype(dtype) if splits > 1 else x[0] for name, x in parts.items()}


def _launch(
    body: Callable[..., None], config: Config, count: int, inputs: Inputs, work: object, out_type: object = ()
) -> Any:
    """`body(thread, number, work, *outputs)`, for each number below `count` on each KV head."""
    kv_heads, sums = inputs.call.cache.kv_heads, config.sums

    def kernel(block: Index, inputs: Inputs, *refs: Any) -> None:
        thread = Thread(inputs, config, ptx.shared_address(refs[-1]), ptx.thread(), rem(block, kv_heads))
        body(thread, div(block, kv_heads), *refs[:-1])

    return config.card.launch(
        kernel,
        name=f"paged_backward_{sums}",
        blocks=count * kv_heads,
        warpgroups=config.threads // ptx.THREADS,
        out_type=out_type,
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(inputs, work)
