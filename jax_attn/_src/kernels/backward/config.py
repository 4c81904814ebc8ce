"""One launch's static choices: what it sums, its tiles, and their places in shared memory."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp

from jax_attn._src.call import Call
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import products, ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tiles import LINE, Tile, TileLayout

type Sums = Literal["q", "kv", "k", "v"]

# What the kernels know of each query and head. `offset` is the LSE, negated and in base 2.
FIELDS = {"offset": jnp.float32, "delta": jnp.float32, "first": jnp.int32, "end": jnp.int32}
ALIBI_FIELDS = {"position": jnp.int32, "slope": jnp.float32}

_MAX_SUMS = 320  # channels. A thread holds half as many numbers.
_MATRIX_REGISTERS = 208  # of a thread's 255
_STAGES = 2
# Resident rows and rows a step, the fastest first. With 64 resident rows, L2 could not keep up on Hopper.
_TILES = (128, 128), (128, 64), (128, 32), (64, 64), (64, 32), (64, 16)


def launches_for_keys(call: Call) -> tuple[Sums, ...]:
    widths = call.cache.head_dim, call.cache.v_head_dim
    return ("kv",) if sum(map(_whole_lines, widths)) <= _MAX_SUMS else ("k", "v")


@dataclasses.dataclass(frozen=True)
class Config:
    """Shared memory holds the two resident tiles, each stage's two tiles, and each stage's records."""

    card: Target
    sums: Sums
    resident: int  # rows of q, or keys
    step: int  # keys, or rows of q
    widths: tuple[int, int]  # of Q and K, and of dO and V
    fields: dict[str, Any]

    @classmethod
    def of(cls, call: Call, card: Target, sums: Sums) -> "Config":
        """With the largest tiles that fit, or else the smallest."""
        alibi, widths = call.params.slopes is not None, (call.cache.head_dim, call.cache.v_head_dim)
        fields = FIELDS | (ALIBI_FIELDS if alibi else {})
        registers = _MATRIX_REGISTERS - (32 if alibi or call.softcap else 0)
        configs = [cls(card, sums, *tile, widths, fields) for tile in _TILES]
        fitting = (
            config
            for config in configs
            if config.shared_bytes <= card.shared_bytes
            and (config.step <= 32 or config._registers <= registers)
            and (config.step <= 64 or card.has_wgmma)
        )
        return next(fitting, configs[-1])

    @property
    def warps(self) -> int:
        return self.resident // products.ROWS

    @property
    def threads(self) -> int:
        return self.warps * ptx.LANES

    def columns(self, name: str) -> int:
        """Of the sums for dq, dk or dv. The tiles' padding is 0."""
        width = self.widths[name == "v"]
        return _whole_lines(width) if self.card.has_wgmma else width

    def resident_tiles(self, smem: SmemAddress) -> tuple[Tile, Tile]:
        return self._tiles(self.resident, smem)

    def streamed_tiles(self, smem: SmemAddress, stage: Index) -> tuple[Tile, Tile]:
        return self._tiles(self.step, smem + self.bytes_of(self.resident) + stage * self.bytes_of(self.step))

    def records(self, smem: SmemAddress, stage: Index) -> SmemAddress:
        """[fields, step] words."""
        return smem + self.bytes_of(self.resident + _STAGES * self.step) + stage * self._record_bytes

    def bytes_of(self, rows: int) -> int:
        """In both tiles."""
        return sum(TileLayout(rows, 2 * width).size for width in self.widths)

    @property
    def shared_bytes(self) -> int:
        return self.bytes_of(self.resident + _STAGES * self.step) + _STAGES * self._record_bytes

    @property
    def _record_bytes(self) -> int:
        return 0 if self.sums == "q" else 4 * len(self.fields) * self.step

    @property
    def _registers(self) -> int:
        """For the sums, the scores, their gradients and, while both of those live, the rounded weights."""
        return sum(map(self.columns, self.sums)) // 2 + self.step + self.step // 4 * (self.sums == "kv")

    def _tiles(self, rows: int, address: SmemAddress) -> tuple[Tile, Tile]:
        first, second = (TileLayout(rows, 2 * width) for width in self.widths)
        return (first, address), (second, address + first.size)


def _whole_lines(width: int) -> int:
    return width + -width % (LINE // 2)
