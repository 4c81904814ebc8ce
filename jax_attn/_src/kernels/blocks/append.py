"""Writes new tokens into the pool, divided by their scales and cast, with a warp for each token.

For a pool with scales of its own, it also works those out.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.kv_format import is_quantised, usable_scale
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.core.scores import ScoreParams, of_head
from jax_attn._src.kernels.blocks import kv_format
from jax_attn._src.kernels.blocks.paged_kv import vector_pointer
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import counter, ptx
from jax_attn._src.kernels.ops.ptx import VECTOR, Real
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

    def write_scaled(
        self, cache: Cache, row: Index, place: "Place", lane: Index, heads: tuple[Index, int], card: Target
    ) -> None:
        """As `write`, into a pool with scales of its own."""
        pools = cache.pools()[: len(self.tokens)]
        teams = [_Teams.of(groups, heads[1]) for groups in kv_format.Groups.of(cache)[: len(pools)]]

        def store(i: int, share: _Share, vectors: list[list[Real]]) -> None:
            pool, head = pools[i], heads[0] + share.head
            vectors = [self._divided(i, values, head) for values in vectors]
            scale = kv_format.group_scale([x for each in vectors for x in each], teams[i].lanes, cache.dtype)
            vector = pool.vector_index(place.page, place.slot, head)

            @pl.when(place.exists & share.exists)
            def _() -> None:
                pl.when(share.leads)(
                    lambda: ptx.store(vector_pointer(pool.scales, vector, share.group, 4), [scale])
                )
                for values, (channel, inside) in zip(vectors, share.vectors, strict=True):
                    target = vector_pointer(pool, vector, channel, 1)
                    write = kv_format.write_scaled_vector
                    pl.when(inside)(functools.partial(write, target, values, scale, cache.dtype, card))

        @pl.loop(0, max(each.turns for each in teams))
        def _(turn: Index) -> None:
            shares = [each.share(turn, lane) for each in teams]
            loaded = [  # All loads come first, so that their latencies overlap.
                [self._load(i, cache, row, heads[0] + share.head, channel) for channel, _ in share.vectors]
                for i, share in enumerate(shares)
            ]
            for i, share in enumerate(shares):
                store(i, share, loaded[i])

        for i, pool in enumerate(pools):
            if teams[i].groups.rotary:
                self._write_rotary(i, pool, row, place, lane, heads)

    def _write_rotary(
        self, i: int, pool: Pool, row: Index, place: "Place", lane: Index, heads: tuple[Index, int]
    ) -> None:
        groups, rotary = kv_format.Groups.of(pool.cache)[i], kv_format.rotary_part(pool)
        vectors, dtype = groups.rotary // VECTOR, jnp.dtype(jnp.bfloat16)

        @pl.loop(lane, jnp.where(place.exists, jnp.int32(heads[1] * vectors), jnp.int32(0)), step=ptx.LANES)
        def _(index: Index) -> None:
            head, channel = heads[0] + div(index, vectors), rem(index, vectors) * VECTOR
            values = self._divided(i, self._load(i, pool.cache, row, head, groups.scaled + channel), head)
            vector = pool.vector_index(place.page, place.slot, head)
            kv_format.write_vector(vector_pointer(rotary, vector, channel, dtype.itemsize), values, dtype)

    def _is_stored(self, i: int, cache: Cache) -> bool:
        return self.tokens[i].dtype == cache.dtype and self.scales[i] is None and not cache.is_scaled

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
        else:
            kv_format.write_vector(target, self._divided(i, values, head), cache.dtype)

    def _divided(self, i: int, values: list[Real], head: Index) -> list[Real]:
        if self.scales[i] is None:
            return values
        # Unless it was refused on the host, a scale that would lose the tokens must show.
        divisor = usable_scale(of_head(self.scales[i], head))
        return [ptx.divide(x, divisor) for x in values]


class _Share(NamedTuple):
    """A lane's part of one group of channels. Past the last group or its end, it reads the last again."""

    head: Index
    group: Index
    exists: Predicate
    leads: Predicate
    vectors: list[tuple[Index, Predicate | bool]]  # the first channel of each, and whether it is this lane's


@dataclasses.dataclass(frozen=True)
class _Teams:
    """A team of neighbouring lanes takes each group, and a warp as many groups a turn as it has teams."""

    groups: kv_format.Groups
    heads: int
    lanes: int

    @classmethod
    def of(cls, groups: kv_format.Groups, heads: int) -> "_Teams":
        """Small teams need few shuffles, but no lane should be idle."""
        vectors = groups.channels // VECTOR
        spare = min(ptx.LANES // pl.next_power_of_2(heads * groups.count), vectors)
        lanes = pl.next_power_of_2(max(pl.cdiv(vectors, _CONVERSIONS_AT_ONCE), spare))
        return cls(groups, heads, min(lanes, ptx.LANES))

    @property
    def turns(self) -> int:
        return pl.cdiv(self.heads * self.groups.count * self.lanes, ptx.LANES)

    def share(self, turn: Index, lane: Index) -> _Share:
        count, width, member = self.groups.count, self.groups.channels, rem(lane, self.lanes)
        number = div(turn * ptx.LANES + lane, self.lanes)
        exists, number = number < self.heads * count, jnp.minimum(number, self.heads * count - 1)
        group, step = rem(number, count), self.lanes * VECTOR

        def vector(first: int) -> tuple[Index, Predicate | bool]:
            channel = first + member * VECTOR
            if first + step <= width:
                return group * width + channel, True
            return group * width + jnp.minimum(channel, width - VECTOR), channel < width

        return _Share(
            div(number, count), group, exists, member == 0, list(map(vector, range(0, width, step)))
        )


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
    card: Target

    def rows(self, first: Index, step: int, heads: tuple[Index, int] | None = None) -> None:
        """Warp w appends row `first + w`, and those `step` apart after it."""
        lane = rem(self.thread, ptx.LANES)

        @pl.loop(first + div(self.thread, ptx.LANES), jnp.int32(self.sequences.total_q), step=step)
        def _(row: Index) -> None:
            place, own = self._place(row, lane), heads or (jnp.int32(0), self.cache.kv_heads)
            if self.cache.is_scaled:
                self.new.write_scaled(self.cache, row, place, lane, own, self.card)
            else:
                self.new.write(self.cache, row, place, lane, own)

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
