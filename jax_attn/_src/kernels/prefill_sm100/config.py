"""The static choices of a `tcgen05` kernel's block, and its shared memory."""

import dataclasses

from jax.experimental import pallas as pl

from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops.parked import PARKING_BYTES
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.schedule.work import Tiling

_CONTROL_BYTES = PARKING_BYTES + 512  # then tensor memory's address, a vote, and the barriers

type Rings = tuple[tuple[TileLayout, int], ...]  # a tile and the slots: for K, and for V unless it is in K


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """Shared memory holds Q, the rings, the mainloop's own bytes, and `_CONTROL_BYTES`."""

    card: Target
    tuned: tuning.Tcgen05
    reader: Reader
    group: int
    q: TileLayout
    softmax_groups: int
    rings: Rings
    own_bytes: int = 0
    blocks: int = 1  # or 2, for a pair
    streams: bool = False  # By stream-K. A block with two warpgroups for the softmax cannot.
    combines: bool = True  # Or else a second launch does.

    @property
    def block_kv(self) -> int:
        return self.rings[0][0].rows

    @property
    def tiling(self) -> Tiling:
        heads = pl.cdiv(self.group, self.blocks)
        return Tiling.of(self.q.rows, heads, self.block_kv, self.tuned.min_tiles_per_split)

    def after(self, rings: int) -> int:
        """The offset of what follows so many rings."""
        return self.q.size + sum(layout.size * slots for layout, slots in self.rings[:rings])

    @property
    def shared_bytes(self) -> int:
        return self.after(len(self.rings)) + self.own_bytes + _CONTROL_BYTES
