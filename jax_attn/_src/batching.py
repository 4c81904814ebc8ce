"""`jax.vmap` over a call, as calls without a mapped axis, so that no implementation needs its own rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call, Result
from jax_attn._src.core.transforms import vary_like

type Attend = Callable[[Call], Result]


def mappable(attend: Attend, serves: Callable[[Call], bool], settings: Callable[[], Any]) -> Attend:
    """Gives `attend` its rule, which is traced within `settings()`.

    The mapped axis is folded into another only if the implementation `serves` that larger call.
    """
    function = jax.custom_batching.custom_vmap(attend)

    @function.def_vmap
    def rule(size: int, in_mapped: list[Call], call: Call) -> tuple[Result, Any]:
        (mapped,) = in_mapped
        writes = call.new is not None and _any(_what_is_stored(mapped))
        pools: tuple[Any, ...] = ()
        if call.new is not None and not writes:  # One append serves all.
            call, mapped = call.with_divisors().appended(), dataclasses.replace(mapped, new=None)
            pools = call.cache.arrays
        with settings():
            out, lse, written = _Mapped(call, mapped, size).attend(function, serves)
        result = out, lse, written or pools
        return result, (True, None if lse is None else True, jax.tree.map(lambda _: writes, result[2]))

    return function


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """`size` calls."""

    call: Call
    mapped: Call  # For each array of `call`, whether it has a leading axis of `size`.
    size: int

    def attend(self, attend: Attend, serves: Callable[[Call], bool]) -> Result:
        call, mapped, params = self.call, self.mapped, self.mapped.params
        if self.size == 0:
            one = jax.eval_shape(lambda: attend(self._each(lambda x: jnp.zeros(x.shape[1:], x.dtype))))
            return jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), one)
        shared = not _any(mapped.cache, mapped.mask, dataclasses.replace(params, slopes=None, sinks=None))
        if shared and call.new is None and not call.batch_invariant:
            if not _any(mapped.meta) and serves(folded := self._into_heads()):
                return jax.tree.map(self._out_of_heads, attend(folded))
            if self._is_decode_with_rows() and serves(folded := self._into_batch()):
                rows = self.size, call.q.shape[-3]
                return jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), attend(folded))
        return self._in_turn(attend)

    def _into_heads(self) -> Call:
        """Each KV head gets `size` times the query heads, so its keys are read once for all."""
        call, mapped, kv_heads = self.call, self.mapped, self.call.cache.kv_heads

        def fold(x: Array | None, is_mapped: bool, axis: int) -> Array | None:
            if x is None:
                return None
            x = self._whole(x, is_mapped)
            before, heads, after = x.shape[1 : axis + 1], x.shape[axis + 1], x.shape[axis + 2 :]
            x = x.reshape(self.size, *before, kv_heads, heads // kv_heads, *after)
            return jnp.moveaxis(x, 0, axis + 1).reshape(*before, self.size * heads, *after)

        params = dataclasses.replace(
            call.params,
            slopes=fold(call.params.slopes, mapped.params.slopes, 1),
            sinks=fold(call.params.sinks, mapped.params.sinks, 0),
        )
        return dataclasses.replace(call, q=fold(call.q, mapped.q, 1), params=params)

    def _out_of_heads(self, x: Array) -> Array:
        rows, heads, kv_heads = len(x), self.call.q.shape[-2], self.call.cache.kv_heads
        split = x.reshape(rows, kv_heads, self.size, heads // kv_heads, *x.shape[2:])
        return jnp.moveaxis(split, 2, 0).reshape(self.size, rows, heads, *x.shape[2:])

    def _is_decode_with_rows(self) -> bool:
        """Bad `cu_q_lens`, or a bad start in a flat table, would otherwise reach into the other calls."""
        meta = self.call.meta
        return meta.cu_q_lens is None and meta.entries.page_start is None and not self.mapped.params.sinks

    def _into_batch(self) -> Call:
        call, mapped = self.call, self.mapped

        def fold(x: Array, is_mapped: bool) -> Array:
            return lax.collapse(self._whole(x, is_mapped), 0, 2)

        q, meta = jax.tree.map(fold, (call.q, call.meta), (mapped.q, mapped.meta))
        if (slopes := call.params.slopes) is not None:
            slopes = self._whole(slopes, mapped.params.slopes)
            slopes = fold(jnp.broadcast_to(slopes, (self.size, *call.q.shape[-3:-1])), True)
        return dataclasses.replace(
            call, q=q, meta=meta, params=dataclasses.replace(call.params, slopes=slopes)
        )

    def _in_turn(self, attend: Attend) -> Result:
        """Pools that differ between the calls become the layers of one, so that none is sliced out."""
        call, appends = self.call, self.call.new is not None
        stacked = appends or _any(self.mapped.cache.arrays)
        pools = call.cache.arrays
        if stacked:
            pools = jax.tree.map(self._whole, pools, self.mapped.cache.arrays)
        whole, layers = pools, 1 if call.cache.layer is None else pools[0].shape[1]
        if stacked and call.cache.layer is not None:
            pools = jax.tree.map(lambda x: lax.collapse(x, 0, 2), pools)

        def one(carried: tuple[Any, ...], index: Array) -> tuple[tuple[Any, ...], Any]:
            own = self._each(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False))
            if stacked:
                layer = jnp.zeros(1, jnp.int32) if own.cache.layer is None else own.cache.layer
                layer = jnp.where((layer >= 0) & (layer < layers), index * layers + layer, -1)
                cache = dataclasses.replace(own.cache, arrays=carried or pools, layer=layer)
                own = dataclasses.replace(own, cache=cache)
            out, lse, written = attend(own)
            return written, (out, lse)

        start = vary_like(pools, _what_is_stored(call)) if appends else ()
        written, (out, lse) = lax.scan(one, start, jnp.arange(self.size, dtype=jnp.int32))
        return out, lse, written and jax.tree.map(lambda x, like: x.reshape(like.shape), written, whole)

    def _each(self, pick: Callable[[Array], Array]) -> Call:
        return jax.tree.map(lambda x, is_mapped: pick(x) if is_mapped else x, self.call, self.mapped)

    def _whole(self, x: Array, is_mapped: bool) -> Array:
        return x if is_mapped else jnp.broadcast_to(x, (self.size, *x.shape))


def _what_is_stored(call: Call) -> tuple[Any, ...]:
    """All that the pools depend on after an append."""
    return call.cache, call.new, call.meta, call.params.k_scale, call.params.v_scale


def _any(*trees: Any) -> bool:
    return any(jax.tree.leaves(trees))
