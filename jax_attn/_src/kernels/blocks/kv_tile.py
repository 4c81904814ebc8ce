"""Gathers a tile of 16 bits for the tensor cores from a pool of any format, with no buffer in between.

16 channels of 8 bits land in the first of the two chunks that they will fill, and their scale in the second.
The thread that copied them widens them in place, so only its own wait lies between the two steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.kv_format import PackedLatent
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather, vector_pointer
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tiles import CHUNK, TileLayout

_PIECE = 16  # channels
_AT_ONCE = 3  # pieces that a thread loads before it widens them: a producer has few registers


def refusal(call: Call) -> str | None:
    for pool in call.cache.pools():
        if (pool.format.groups or 1) > 1 and _group_channels(pool) % _PIECE:
            return (
                f"each scale to serve a multiple of {_PIECE} channels, and one serves {_group_channels(pool)}"
            )
    return None


def unit(call: Call, reader: Reader) -> float:
    """What a value in the tile must be multiplied by to be the real one."""
    return 1.0 if call.cache.is_scaled else reader.unit


@dataclasses.dataclass(frozen=True)
class KVTile:
    """One warp's rows of it. Unseen rows, and the columns past the pool's, become zeros."""

    gather: WarpGather
    pool: Pool
    reader: Reader
    layout: TileLayout
    address: SmemAddress

    def start(self, lookup: PageLookup) -> None:
        """The caller commits the copies."""
        if not self.reader.converts:
            self.gather.copy(lookup, (self.pool, self.layout, self.address))
            return
        vectors = self.gather.vector(lookup, self.pool)
        for top in self._tops:
            vector = ptx.shuffle(vectors, top + self._row)
            self._if_own(top, functools.partial(self._start_row, top, jnp.maximum(vector, 0), vector < 0))

    def widen(self) -> None:
        """Once this thread's copies have landed."""
        if not self.reader.converts:
            return
        lines = [line for line in range(self.layout.lines) if self._is_narrow(line)]
        for top in self._tops:
            self._if_own(top, functools.partial(self._widen_row, top, lines))

    # Four lanes share a line, so eight cover two rows, whose chunks the swizzle puts in different banks.

    @property
    def _across(self) -> int:
        return self.layout.chunks // 2

    @property
    def _tops(self) -> range:
        return range(0, self.gather.rows, ptx.LANES // self._across)

    @property
    def _row(self) -> Index:
        return div(self.gather.lane, self._across)

    @property
    def _piece(self) -> Index:
        return rem(self.gather.lane, self._across)

    @property
    def _first(self) -> SmemAddress:
        return self.address + self.layout.offset(self.gather.first_row + self._row, 2 * self._piece)

    def _offset(self, top: int, line: int) -> int:
        return (top // 8 * self.layout.lines + line) * self.layout.line_stride

    def _if_own(self, top: int, step: Callable[[], None]) -> None:
        pl.when(top + self._tops.step <= self.gather.rows or self._row < self.gather.rows - top)(step)

    def _channel(self, line: int) -> int:
        return line * self._across * _PIECE

    def _is_narrow(self, line: int) -> bool:
        """Or else it holds the packed pool's last channels, which have 16 bits."""
        return not self.pool.format.packed or self._pools_channel(line) < PackedLatent.SCALED

    def _pools_channel(self, line: int) -> int:
        return self.pool.columns.start + self._channel(line)

    def _whole_group(self, line: int) -> int | None:
        """The group of channels that this line lies in, if it is only one."""
        last = (self.pool.format.groups or 1) - 1
        first, end = self._pools_channel(line), self._pools_channel(line + 1)
        groups = {min(channel // _group_channels(self.pool), last) for channel in (first, end - 1)}
        return groups.pop() if len(groups) == 1 else None

    def _takes_a_scale(self, line: int) -> bool:
        """Or else the line before has the same."""
        same = line > 0 and self._whole_group(line) is not None
        return self.pool.cache.is_scaled and not (
            same and self._whole_group(line) == self._whole_group(line - 1)
        )

    @property
    def _scale_place(self) -> SmemAddress:
        return (self._first ^ CHUNK) + 4 * div(self.gather.lane, 8)

    def _start_row(self, top: int, vector: Index, unseen: Predicate) -> None:
        pool, piece = self.pool, self._piece
        source = vector_pointer(pool, vector, piece, _PIECE)
        size = math.gcd(pool.vector_stride, pool.byte_offset, pool.width, CHUNK)
        for line in range(self.layout.lines):
            offset, channel = self._offset(top, line), self._channel(line)
            if self._is_narrow(line):
                for byte in range(0, _PIECE, size):
                    zeros = self._or_past_the_end(unseen, line, byte)
                    ptx.copy_async(
                        self._first, source, zeros, size=size, offsets=(offset + byte, channel + byte)
                    )
                if self._takes_a_scale(line):
                    ptx.copy_async(
                        self._scale_place, self._scale(vector, line), unseen, size=4, offsets=(offset, 0)
                    )
                continue
            rotary = PackedLatent.ROTARY_OFFSET + 2 * (self._pools_channel(line) - PackedLatent.SCALED)
            for half in 0, CHUNK:
                ptx.copy_async(
                    self._first ^ half,
                    vector_pointer(pool, vector, piece, 2 * CHUNK),
                    self._or_past_the_end(unseen, line, half // 2),
                    size=CHUNK,
                    offsets=(offset, rotary + half - pool.byte_offset),
                )

    def _or_past_the_end(self, unseen: Predicate, line: int, channel: int) -> Predicate:
        left = self.pool.width - self._channel(line) - channel
        return unseen if left > (self._across - 1) * _PIECE else unseen | (self._piece * _PIECE >= left)

    def _scale(self, vector: Index, line: int) -> Pointer:
        if (known := self._whole_group(line)) is not None:
            return vector_pointer(self.pool.scales, vector, jnp.int32(known), 4)
        group = div(self._pools_channel(line) + self._piece * _PIECE, _group_channels(self.pool))
        last = (self.pool.format.groups or 1) - 1
        return vector_pointer(self.pool.scales, vector, jnp.minimum(group, last), 4)

    def _widen_row(self, top: int, lines: list[int]) -> None:
        scale: Real | None = None
        for at in range(0, len(lines), _AT_ONCE):
            loaded = []
            for line in lines[at : at + _AT_ONCE]:
                offset = self._offset(top, line)
                if self._takes_a_scale(line):
                    (scale,) = ptx.load(self._scale_place, 1, jnp.float32, offset)
                loaded.append((offset, ptx.load(self._first, 4, jnp.int32, offset), scale))
            for offset, words, own in loaded:
                self._store(self.reader.widened(words, own), offset)
        if self.reader.q_dtype != jnp.bfloat16:
            for line in range(len(lines), self.layout.lines):
                offset = self._offset(top, line)
                pairs = [x for half in (0, CHUNK) for x in ptx.load(self._first ^ half, 4, jnp.int32, offset)]
                reals = (ptx.unpack(pair, jnp.bfloat16) for pair in pairs)
                self._store([ptx.pack(x, y, self.reader.q_dtype) for x, y in reals], offset)

    def _store(self, pairs: list[Packed], offset: int) -> None:
        ptx.store(self._first, pairs[:4], offset)
        ptx.store(self._first ^ CHUNK, pairs[4:], offset)


def _group_channels(pool: Pool) -> int:
    return (PackedLatent.SCALED if pool.format.packed else pool.array.shape[-1]) // (pool.format.groups or 1)
