"""Writes new tokens into the pool, divided by their scales and cast, with a warp for each token."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.kv_format import is_quantised
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams, of_head
from jax_attn._src.core.softmax import MIN_SCALE
from jax_attn._src.kernels.blocks import kv_format
from jax_attn._src.kernels.blocks.paged_kv import vector_pointer
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import counter, ptx
from jax_attn._src.kernels.ops.ptx import VECTOR
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate

WARPS = ptx.THREADS // ptx.LANES
_COPIES_AT_ONCE, _CONVERSIONS_AT_ONCE = 8, 4  # vectors whose loads a thread has in flight together
_PATIENCE = 256  # looks at the flags, each a trip to L2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NewTokens:
    """K's and then V's: arrays, or inside a kernel their refs."""

    tokens: tuple[Any, ...]  # [total_q, kv_heads, head_dim]
    scales: tuple[Any, ...]

    @classmethod
    def of(cls, tokens: tuple[Any, ...], params: ScoreParams) -> "NewTokens":
        return cls(tokens, (params.k_scale, params.v_scale)[: len(tokens)])

    def convertible(self, cache: Cache) -> bool:
        """Tokens that come quantised can only be copied."""
        return all(not is_quantised(x.dtype) or self._is_stored(i, cache) for i, x in enumerate(self.tokens))

    def write(self, cache: Cache, row: Index, place: "Place", lane: Index, heads: tuple[Index, int]) -> None:
        """One warp writes a token's vectors, for so many heads from the first."""
        pools, vectors = cache.pools(), max(tokens.shape[-1] for tokens in self.tokens) // VECTOR
        copies = all(self._is_stored(i, cache) for i in range(len(self.tokens)))
        turns = pl.cdiv(heads[1] * vectors, ptx.LANES)
        at_once = min(turns, _COPIES_AT_ONCE if copies else _CONVERSIONS_AT_ONCE)

        @pl.loop(0, pl.cdiv(turns, at_once))
        def _(batch: Index) -> None:
            stores = []  # All loads come first, so that their latencies overlap.
            for turn in range(at_once):
                index = (batch * at_once + turn) * ptx.LANES + lane
                head, channel = div(index, vectors), rem(index, vectors) * VECTOR
                wanted, head = place.exists & (head < heads[1]), heads[0] + jnp.minimum(head, heads[1] - 1)
                for i in range(len(self.tokens)):
                    vector = pools[i].vector_index(place.page, place.slot, head)
                    target = vector_pointer(pools[i], vector, channel, cache.dtype.itemsize)
                    values = self._load(i, cache, row, head, channel)
                    store = functools.partial(self._store, i, cache, target, values, head)
                    stores.append((wanted & (channel < pools[i].width), store))
            for wanted, store in stores:
                pl.when(wanted)(store)

    def _is_stored(self, i: int, cache: Cache) -> bool:
        return self.tokens[i].dtype == cache.dtype and self.scales[i] is None

    def _load(self, i: int, cache: Cache, row: Index, head: Index, channel: Index) -> list[Array]:
        tokens: GmemRef = self.tokens[i]
        (_, heads, width), size = tokens.shape, tokens.dtype.itemsize
        source = Pointer(tokens).plus(row * heads + head, width * size)
        source = source.plus(jnp.minimum(channel, width - VECTOR), size)
        if self._is_stored(i, cache):
            return ptx.load(source, VECTOR * size // 4, jnp.int32)
        return ptx.load_vector(source, tokens.dtype)

    def _store(self, i: int, cache: Cache, target: Pointer, values: list[Array], head: Index) -> None:
        if self._is_stored(i, cache):
            ptx.store(target, values)
            return
        if self.scales[i] is not None:
            divisor = of_head(self.scales[i], head)
            # Unless it was refused on the host, a scale that would lose the tokens must show.
            usable = (jnp.abs(divisor) >= MIN_SCALE) & (jnp.abs(divisor) < jnp.inf)
            divisor = jnp.where(usable, divisor, jnp.float32(jnp.nan))
            values = [ptx.divide(x, divisor) for x in values]
        kv_format.write_vector(target, values, cache.dtype)


class Place(NamedTuple):
    """Of a new token in the pool."""

    page: Index
    slot: Index
    exists: Predicate


@dataclasses.dataclass(frozen=True)
class Append:
    """One thread's part in the append of a step."""

    cache: Cache
    new: NewTokens
    sequences: Sequences
    thread: Index

    def rows(self, first: Index, step: int, heads: tuple[Index, int] | None = None) -> None:
        """Warp w appends row `first + w`, and those `step` apart after it."""
        lane = rem(self.thread, ptx.LANES)

        @pl.loop(first + div(self.thread, ptx.LANES), jnp.int32(self.sequences.total_q), step=step)
        def _(row: Index) -> None:
            every_head = jnp.int32(0), self.cache.kv_heads
            self.new.write(self.cache, row, self._place(row, lane), lane, heads or every_head)

    def _place(self, row: Index, lane: Index) -> Place:
        meta, size, owner = self.sequences.meta, self.cache.page_size, self.sequences.owner(row, lane)
        (first_row, rows), seq = self.sequences.rows(owner), jnp.minimum(owner, meta.batch - 1)
        entry = meta.entries[seq]
        position = jnp.maximum(entry.kv_len, 0) - (first_row + rows - row)
        placed = (owner == seq) & ~meta.lacks_place(entry, position, self.cache) & ~self.cache.lacks_layer()
        start = meta.table_start(seq, entry)
        page = lax.cond(placed, lambda: meta.page(start, div(position, size)), lambda: jnp.int32(-1))
        return Place(page, rem(position, size), self.cache.holds(page))


@dataclasses.dataclass(frozen=True)
class SharedAppend:
    """The append inside a launch that also attends. Any row may see the slot of any other.

    The first few blocks each append a share of the rows and raise a flag, and every block waits for the flags
    before it reads the pool. CUDA does not promise that those blocks are running. So a block that has waited
    too long appends all the rows itself, which is harmless, because it writes the same bits.
    """

    append: Append
    words: GmemRef  # a flag for each share, and then the count of blocks that have left the flags behind
    blocks: int

    @staticmethod
    def declare(total_q: int, blocks: int) -> GmemRef:
        """As a kernel's output, for so many resident blocks."""
        shares = min(pl.cdiv(total_q, WARPS), blocks, ptx.THREADS)
        return cast(GmemRef, jax.ShapeDtypeStruct((shares + 1, counter.BYTES // 4), jnp.float32))

    def start(self, block: Index) -> None:
        """Each block calls this, perhaps `wait`, and then `leave`, with all its threads."""

        @pl.when(block < self._shares)
        def _() -> None:
            self.append.rows(block * WARPS, self._shares * WARPS)
            ptx.sync_block()  # One thread's release then covers the stores of all.
            counter.raise_flag(self._word(block), self.append.thread == 0)

    def wait(self) -> None:
        own = self._word(jnp.minimum(self.append.thread, self._shares - 1))
        missing = lax.while_loop(
            lambda state: state[1] & (state[0] < _PATIENCE),
            lambda state: (state[0] + 1, ptx.any_thread(counter.is_lowered(own))),
            (jnp.int32(0), jnp.bool_(True)),
        )[1]

        @pl.when(missing)
        def _() -> None:
            thread = ptx.unforeseen(self.append.thread)
            dataclasses.replace(self.append, thread=thread).rows(jnp.int32(0), WARPS)
            ptx.sync_block()

    def leave(self) -> None:
        """The last block lowers the flags. It takes three trips to L2, so call it beside other waits."""
        left, thread = self._word(jnp.int32(self._shares)), self.append.thread

        @pl.when(thread < ptx.LANES)
        def _() -> None:
            pl.when(thread == 0)(lambda: counter.prepare(left, counter.MANY))
            last = counter.arrive(left, jnp.int32(self.blocks), thread == 0, counter.MANY)

            @pl.when(ptx.any_lane(last))
            def _() -> None:
                ptx.sync_warp()
                lower = pl.loop(thread, jnp.int32(self._shares), step=ptx.LANES)
                lower(lambda share: counter.lower_flag(self._word(share)))

    @property
    def _shares(self) -> int:
        return self.words.shape[0] - 1

    def _word(self, index: Index) -> Pointer:
        return Pointer(self.words).plus(index, counter.BYTES)
