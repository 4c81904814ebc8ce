"""Sums over every pair of a query and a key that it sees, once the LSE is known."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.transforms import vary_like
from jax_attn._src.xla import blocking, lanes, ordered_sums, reading
from jax_attn._src.xla.blocking import Blocking, Platform
from jax_attn._src.xla.lanes import Lanes
from jax_attn._src.xla.reading import Keys

# One for each query and head, and some for each key and KV head. All are float32 with an axis of channels.
type Sums = tuple[Array, tuple[Array, ...]]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Those of one turn. The axes are lane, KV head, row, and then key or channel."""

    lanes: Lanes
    keys: Keys
    rows: dict[str, Array]  # float32: `q`, `lse` and what else was given
    visible: Array

    def dot(self, of_rows: Array, of_keys: Array) -> Array:
        return jnp.einsum("lhrd,lhkd->lhrk", of_rows, of_keys, precision=self.lanes.precision)

    def weights(self) -> tuple[Array, Callable[[Array], Array]]:
        """And what turns the scores' gradients into those of the products of q and k."""
        scores = functools.partial(self.lanes.scores, key_position=self.keys.position)
        found, to_products = jax.vjp(scores, self.dot(self.rows["q"], self.keys.k))
        return jnp.exp(jnp.minimum(found - self.rows["lse"], 0)), lambda x: to_products(x)[0]

    def seen(self, x: Array) -> Array:
        return jnp.where(self.visible, x, 0)

    def over_keys(self, factors: Array, of_keys: Array) -> Array:
        return self._sum("lhrk,lhkd->lhrd", factors, of_keys)

    def over_rows(self, factors: Array, of_rows: Array) -> Array:
        return self._sum("lhrk,lhrd->lkhd", factors, of_rows)

    def _sum(self, equation: str, factors: Array, vectors: Array) -> Array:
        """A hidden pair's factor is 0, and 0 * NaN is NaN. So the factors must say what is not finite."""
        vectors = jnp.where(jnp.isfinite(vectors), vectors, 0)
        return jnp.einsum(equation, self.seen(factors), vectors, precision=self.lanes.precision)


def sums(
    call: Call,
    rows: dict[str, Array],
    terms: Callable[[Pairs], Sums],
    width: int,
    key_widths: tuple[int, ...] = (),
) -> Sums:
    """[total_q, q_heads, width], and [pages, page_size, kv_heads, channels] for each of `key_widths`.

    `rows` are [total_q, q_heads] or have channels too. One of them is the `lse`.
    """
    rows = {name: x if x.ndim == 3 else x[..., None] for name, x in (rows | {"q": call.q}).items()}

    def on(platform: Platform) -> Sums:
        slots = call.cache.num_pages, call.cache.page_size, call.cache.kv_heads
        of_keys = tuple(jnp.zeros((*slots, each), jnp.float32) for each in key_widths)
        found = vary_like((jnp.zeros((*call.q.shape[:2], width), jnp.float32), of_keys), (call, rows))
        for blocks in blocking.blockings(call, platform):
            found = _of_sequences(call, blocks, rows, terms, found)
        return found

    return lax.platform_dependent(
        cpu=functools.partial(on, blocking.CPU), default=functools.partial(on, blocking.ACCELERATOR)
    )


def _of_sequences(
    call: Call, blocks: Blocking, rows: dict[str, Array], terms: Callable[[Pairs], Sums], found: Sums
) -> Sums:
    tiles = lanes.tiles(call, blocks)
    tiles = jax.tree.map(lambda x: jnp.pad(x, (0, -len(x) % blocks.lanes)), tiles)  # so that none comes twice

    def of_lanes(turn: Array, found: Sums) -> Sums:
        own = Lanes.of(call, blocks, tiles, turn)
        given = {name: x.at[own.row].get(mode="clip").astype(jnp.float32) for name, x in rows.items()}
        given["lse"] = jnp.where(own.row[..., None, None] < len(call.q), given["lse"], -jnp.inf)
        given = jax.tree.map(own.by_head, given)

        def of_keys(place: Array, so_far: Sums) -> Sums:
            keys = reading.keys(call, own.tiles, own.query, place)
            pairs = Pairs(own, keys, given, keys.visible & (given["lse"] != -jnp.inf))
            by_row, by_key = terms(pairs)
            return so_far[0] + by_row, by_key and _added(so_far[1], pairs, by_key)

        zeros = vary_like(jnp.zeros((*given["lse"].shape[:3], found[0].shape[2]), jnp.float32), found)
        by_row, by_key = own.over_keys(of_keys, (zeros, found[1]))
        return found[0].at[own.row].set(own.by_token(by_row), mode="drop"), by_key

    return lanes.over_tiles(of_lanes, found, tiles, blocks)


def _added(totals: tuple[Array, ...], pairs: Pairs, tokens: tuple[Array, ...]) -> tuple[Array, ...]:
    keys, seen = pairs.keys, pairs.visible.any(axis=2).swapaxes(1, 2)
    page = jnp.where(seen if keys.page.shape[2] > 1 else seen.any(axis=2, keepdims=True), keys.page, -1)
    return ordered_sums.added(
        totals, *jax.tree.map(lambda x: lax.collapse(x, 0, 2), (page, keys.slot, tokens))
    )
