"""What each block of Hopper's prefill would do, worked out by its own schedule code under XLA."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.call import Call
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Entry, Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.schedule.persistent import Planner
from jax_attn._src.scheduler.costs import CostModel
from jax_attn._src.scheduler.stream_k import UNSPLIT

TUNING = tuning.look_up("H100", 128)
PAGE_SIZE = 64

# `rows` are rows of q, and `tiles` are key tiles. An empty range of tiles still writes a result.
Split = collections.namedtuple("Split", "block rows head tiles partial cost")


@dataclasses.dataclass(frozen=True)
class Setting:
    kv_heads: int = 8
    group: int = 4
    mask: Mask = dataclasses.field(default_factory=lambda: Mask(None, 0))
    capacity: int = 131072
    num_sms: int = 132
    num_splits: int | None = None


@dataclasses.dataclass(frozen=True)
class Walk:
    splits: list[Split]
    split_counts: np.ndarray  # of the work_tile that each block opens
    block_kv: int
    tile_cost: int  # of a whole KV tile

    def tiles_by_sm(self, num_sms):
        """With the blocks placed on the SMs in turn. Writing the zeros of a padding row counts as a tile."""
        loads = np.zeros(num_sms, int)
        for split in self.splits:
            loads[split.block % num_sms] += max(len(split.tiles), split.partial == UNSPLIT)
        return loads

    def costs_by_sm(self, num_sms):
        """Each split pays for its own ends and for masking its first and last tile."""
        sms, costs = np.int64([(split.block % num_sms, split.cost) for split in self.splits]).T
        return np.bincount(sms, costs, num_sms)


def prefill(setting, q_lens, kv_lens, total_q):
    bounds = np.cumsum([0, *q_lens], dtype=np.int32)
    work, counts, split_counts = _plan_prefill(setting, total_q, np.int32(kv_lens), bounds)
    splits = _splits(counts, functools.partial(_prefill_split, setting, total_q, work))
    return Walk(splits, np.asarray(split_counts), work.block_kv, CostModel.counted(work.block_kv).tile)


def call_of(setting, kv_lens, bounds=None):
    """With only what a schedule looks at."""
    table = jnp.zeros((len(kv_lens), setting.capacity // PAGE_SIZE), jnp.int32)
    cache = Cache((jnp.zeros((1, PAGE_SIZE, setting.kv_heads, 1)),))
    meta = Metadata(table, Entry(kv_lens), bounds)
    return Call(
        None,
        cache,
        None,
        meta,
        ScoreParams(),
        1.0,
        setting.mask,
        None,
        None,
        False,
        setting.num_splits,
        False,
    )


def _splits(counts, describe):
    counts = np.asarray(counts)
    block, number = np.int32([(b, n) for b, count in enumerate(counts) for n in range(count)]).T
    padded = (np.pad(x, (0, -len(x) % 4096)) for x in (block, number))  # Few shapes, few compilations.
    fields = (np.asarray(field)[: len(block)].tolist() for field in describe(*padded))
    return [
        Split(b, range(row, row + tokens), head, range(start, stop), partial, cost)
        for b, row, tokens, head, start, stop, partial, cost in zip(block.tolist(), *fields, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plan_prefill(setting, total_q, kv_lens, bounds):
    call = call_of(setting, kv_lens, bounds)
    work, infos = planner(setting, total_q, call).under_xla(call)
    counts = work.schedules[:].count
    return work, counts, 0 * counts if infos is None else infos[:].splits


def planner(setting, total_q, call):
    return Planner.of(call, HeadMajor(128, 64, setting.group, total_q), TUNING.prefill, setting.num_sms)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prefill_split(setting, total_q, work, block, number):
    work_tile = work.work_tile(block, number)
    return (
        work_tile.queries.first_row,
        work_tile.queries.tokens,
        work_tile.rows.kv_head,
        work_tile.tiles.start,
        work_tile.tiles.stop,
        work_tile.split,
        CostModel.counted(work.block_kv).of(work_tile.tiles, work_tile.queries.tokens * setting.group <= 64),
    )
