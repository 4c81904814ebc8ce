"""The rings of KV tiles in shared memory, and the warpgroup that fills them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import rem
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather
from jax_attn._src.kernels.ops import ptx, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tensor_memory import InShared
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.scheduler.tiles import KVTiles

# Calls its last argument with each piece of a turn's tile that the block holds.
type EachPiece = Callable[[KVTile, Index, Callable[[KVTile], None]], None]


@dataclasses.dataclass(frozen=True)
class Ring:
    """The block's KV tile number n has slot n % slots."""

    layout: TileLayout
    address: SmemAddress
    filled: Barriers
    read: Barriers
    relayed: Barriers | None  # In a pair: the second block's slot is filled too.

    @property
    def barriers(self) -> list[Barriers]:
        return [self.filled, self.read, *([self.relayed] if self.relayed else [])]

    @property
    def blocks(self) -> int:
        return 2 if self.relayed else 1

    def slot(self, turn: Index) -> SmemAddress:
        return self.address + rem(turn, self.filled.count) * self.layout.size

    def operand(self, turn: Index, *, transposed: bool, landed: bool = False) -> InShared:
        """Waits for it, unless it is known to have `landed`."""
        if not landed:
            self._wait_for_own(turn)
            if self.relayed:
                self.relayed.wait(turn)
        return InShared(self.layout, self.slot(turn), transposed)

    def relay(self, turn: Index) -> None:
        """By one thread of the second block. A `cp.async` can arrive only in its own."""
        assert self.relayed
        self._wait_for_own(turn)
        self.relayed.arrive(turn)

    def free(self, turn: Index) -> None:
        """Once the products so far are complete."""
        tensor_memory.commit(self.read.at(turn), self.blocks)

    def wait_for_products(self, turn: Index) -> None:
        self.read.wait(turn)
        tensor_memory.acquire()

    def _wait_for_own(self, turn: Index) -> None:
        self.filled.wait(turn)
        ptx.fence_for_wgmma()  # A `cp.async` arrives without one.


def fill(
    rings: Sequence[Ring],
    gather: WarpGather,
    reader: Reader,
    each_piece: EachPiece,
    tiles: KVTiles,
    done: Index,
) -> None:
    """K runs a tile ahead of V, as the products do. An 8-bit tile is widened a step after its start.

    A pair's tiles are half as large, so there it is two steps, to keep as many bytes in flight.
    """
    count, converts, delay = tiles.count, reader.converts, rings[0].blocks

    def advance(ring: Ring, pool: Pool, step: Index, lookup: PageLookup) -> None:
        def visit(step: Index, each: Callable[[KVTile], None]) -> None:
            own = dataclasses.replace(gather, lane=ptx.unforeseen(gather.lane))
            each_piece(KVTile(own, pool, reader, ring.layout, ring.slot(done + step)), done + step, each)

        def widen() -> None:
            ptx.wait_for_copies(in_flight=delay * len(rings) - 1)
            visit(step - delay, KVTile.widen)
            ptx.fence_for_wgmma()
            ring.filled.arrive(done + step - delay)

        def start() -> None:
            ring.read.wait(done + step, earlier=True)
            visit(step, lambda piece: piece.start(lookup))
            if not converts:
                ring.filled.arrive_after_copies(done + step)

        if converts:
            pl.when((step >= delay) & (step < count + delay))(widen)
        pl.when((step >= 0) & (step < count))(start)
        if converts:
            ptx.commit_copies()

    def look_up(step: Index | int) -> PageLookup:
        return gather.look_up((tiles.start + step) * rings[0].layout.rows)

    def each_ring(step: Index, lookups: list[PageLookup]) -> list[PageLookup]:
        following = look_up(step + 1)
        for lag, (ring, pool) in enumerate(zip(rings, gather.cache.pools(), strict=False)):
            advance(ring, pool, step - lag, lookups[lag])
        return [following, *lookups[:-1]]

    steps = count + (len(rings) - 1 + delay * converts)
    lax.fori_loop(jnp.int32(0), steps, each_ring, [look_up(0)] * len(rings))
