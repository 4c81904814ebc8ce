"""How much one turn of the XLA path's loops takes on, for each platform."""

import dataclasses

from jax_attn._src.call import Call
from jax_attn._src.core.mask import MAX_POSITION
from jax_attn._src.scheduler.tiles import max_query_tiles


@dataclasses.dataclass(frozen=True)
class Platform:
    block_q: int  # the most queries in a tile
    block_kv: tuple[int, int]  # A tile gets from so few keys in a turn to so many, if there are few tiles.
    elements: int  # that a turn gathers or scores
    # A loop of up to this many turns takes them all, needed or not, so that its trip count is static.
    static_turns: int
    invariant: tuple[int, int]  # `block_q` and `block_kv` under `batch_invariant`
    branches: bool  # A branch on the data is cheap.


# A CPU wakes its threads for every operation, so a turn must be worth that: with a ninth of the elements,
# which would fit the L2 cache, decode takes about 1.8 times as long on two cores.
CPU = Platform(
    block_q=64, block_kv=(128, 256), elements=9 * 2**16, static_turns=1, invariant=(8, 256), branches=True
)
# A GPU wants few, large launches, and waits for the host on every turn of a loop whose trip count is traced.
ACCELERATOR = Platform(
    block_q=256, block_kv=(256, 8192), elements=2**25, static_turns=4, invariant=(64, 1024), branches=False
)


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A turn attends `lanes` tiles of `block_q` queries, each to `block_kv` keys."""

    q_lens: range  # It serves the sequences with so many queries.
    lanes: int
    block_q: int
    block_kv: int
    static_turns: int
    branches: bool


def blockings(call: Call, platform: Platform) -> list[Blocking]:
    """Tiles for the mean sequence, and larger ones for any far longer, such as a prompt among decode rows."""
    every, selects = range(1, MAX_POSITION), call.meta.topk is not None  # Each query then has its own keys.
    if call.batch_invariant:  # XLA's order of summation depends on the shapes.
        block_q, block_kv = platform.invariant
        return [Blocking(every, 1, 1 if selects else block_q, block_kv, 0, platform.branches)]
    if selects:
        return [_fitting(call, platform, every, 1)]
    total_q = len(call.q)
    small, large = (_even(count, platform.block_q) for count in (-(-total_q // call.meta.batch), total_q))
    if call.meta.cu_q_lens is None or large <= 2 * small:
        return [_fitting(call, platform, every, small)]
    least = max(2 * small, large // 4)
    return [
        _fitting(call, platform, range(1, least), small),
        _fitting(call, platform, range(least, MAX_POSITION), large),
    ]


def max_tiles(call: Call, q_lens: range, block_q: int) -> int:
    """Of the sequences with so many queries. Padding rows take no tile."""
    sequences = min(call.meta.batch, len(call.q) // q_lens.start)
    return max_query_tiles(len(call.q), sequences - 1, block_q)


def _fitting(call: Call, platform: Platform, q_lens: range, block_q: int) -> Blocking:
    q_heads, cache = call.q.shape[1], call.cache
    head_dim = max(cache.head_dim, cache.v_head_dim)
    per_key = max(cache.kv_heads * head_dim, block_q * q_heads)
    reach = call.reach(block_q)
    tiles, (fewest, most) = max_tiles(call, q_lens, block_q), platform.block_kv
    block_kv = _even(reach, min(max(platform.elements // (tiles * per_key), fewest), most))
    lanes = platform.elements // (block_kv * per_key + block_q * q_heads * head_dim)
    return Blocking(
        q_lens, _even(tiles, max(lanes, 1)), block_q, block_kv, platform.static_turns, platform.branches
    )


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that are at most `most`."""
    return -(-count // -(-count // most))
