"""What a machine can take: which cases to skip, how many backends to hold, and how far a CPU scales."""

import dataclasses

from bench._src.shape import FP8, ITEM_BYTES, Shape

# Rough rates at which one CPU core gets a case through the reference and every backend.
CPU_FLOPS_PER_S = 1.5e9
CPU_BYTES_PER_S = 30e6
CPU_SEQUENCES_PER_S = 200


def obstacle(shape: Shape, memory: int) -> str | None:
    """Why the case must be skipped, if it must."""
    if shape.dtype in FP8 and FP8.get(shape.cache_dtype) != FP8[shape.dtype]:
        return "FP8 queries need a pool of their own dtype"
    if shape.cache_dtype != shape.dtype and ITEM_BYTES[shape.cache_dtype] > 1:
        return "a pool must be int8, FP8 or have the queries' dtype"
    if group_size(shape, memory) < 1:
        return f"too large for the device's {memory / 2**30:.0f} GiB of memory, with the reference beside it"
    return None


def group_size(shape: Shape, memory: int) -> int:
    """How many backends can hold their own copy of the inputs at once."""
    pool, queries = _pool_bytes(shape), _query_bytes(shape)
    # An 8-bit pool is made, and read by the reference, through float32.
    widened = 4 if ITEM_BYTES[shape.cache_dtype] == 1 else 1
    if shape.backward:  # With their gradients.
        pool, queries = 2 * pool, 2 * queries
    longest = max(shape.kv_lens) * shape.token_bytes * widened
    # Judging holds several float64 arrays like q, and the longest sequence in float64. Making a
    # backend's copy takes another two. Neither framework's allocator lends the other what it has freed.
    spare = int(0.7 * memory) - 20 * queries - 6 * longest - 3 * pool * widened
    return spare // (2 * pool + 4 * queries)


def scaled(shape: Shape, seconds: float) -> tuple[Shape, str]:
    """A case that a CPU finishes in about that time, and in words how it differs, if it does."""
    small = shape
    while _cpu_seconds(small) > seconds and (smaller := _shrunk(small)) != small:
        small = smaller
    if small == shape:
        return shape, ""
    changes = (
        f"{what} {new} for {old}"
        for (what, new), old in zip(_sizes(small).items(), _sizes(shape).values(), strict=True)
        if new != old
    )
    return dataclasses.replace(small, published=None), "; ".join(changes) or "no spare pages"


def _shrunk(shape: Shape) -> Shape:
    """Gives up first what says least about a kernel. The GQA group always stays."""
    if shape.pool_pages or shape.table_width:
        return dataclasses.replace(shape, pool_pages=0, table_width=0)
    if shape.kv_heads > 1:
        kv_heads = shape.kv_heads // 2
        return dataclasses.replace(
            shape, q_heads=shape.q_heads // shape.kv_heads * kv_heads, kv_heads=kv_heads
        )
    if shape.batch > 4 and shape.batch * 64 > max(shape.kv_lens):
        kept = sorted(shape.lengths, reverse=True)[::2]  # The longest chunk stays.
    else:
        kept = [(-(-q_len // 2), -(-kv_len // 2)) for q_len, kv_len in shape.lengths]
        shape = dataclasses.replace(shape, topk=shape.topk and -(-shape.topk // 2))
    q_lens, kv_lens = zip(*kept, strict=True)
    return dataclasses.replace(shape, q_lens=q_lens, kv_lens=kv_lens)


def _sizes(shape: Shape) -> dict[str, object]:
    return {
        "heads": f"{shape.q_heads}/{shape.kv_heads}",
        "batch": shape.batch,
        "queries": max(shape.q_lens),
        "length": max(shape.kv_lens),
        "topk": shape.topk,
    }


def _cpu_seconds(shape: Shape) -> float:
    """The slowest backend pads every sequence to the table's width and masks afterwards."""
    keys = shape.batch * max(shape.page_size, *shape.kv_lens, shape.table_width * shape.page_size)
    flops = 4 * keys * max(shape.q_lens) * shape.q_heads * shape.head_dim * (4 if shape.backward else 1)
    moved = max(_pool_bytes(shape), keys * shape.token_bytes) + 4 * _query_bytes(shape)
    return flops / CPU_FLOPS_PER_S + moved / CPU_BYTES_PER_S + shape.batch / CPU_SEQUENCES_PER_S


def _pool_bytes(shape: Shape) -> int:
    slots = max(shape.pool_pages * shape.page_size, sum(shape.kv_lens) + shape.batch * (shape.page_size - 1))
    columns = max(shape.table_width, max(shape.kv_lens) // shape.page_size)
    return slots * shape.token_bytes + 4 * (shape.batch + shape.empty_rows) * columns


def _query_bytes(shape: Shape) -> int:
    """Or those of the output, and with the queries' indices."""
    head_bytes = max(shape.head_dim, shape.out_dim) * ITEM_BYTES[shape.out_dtype]
    return sum(shape.q_lens) * (shape.q_heads * head_bytes + 4 * (shape.topk or 0))
