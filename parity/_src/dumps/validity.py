"""Refuses a call that is misshapen, too large or has invalid metadata, and names the cause."""

import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.dumps.shapes import require
from torch_ref import reference
from torch_ref.reference import Call

LIMITS = {
    "queries": 2**20,
    "keys in a sequence": 2**20,
    "sequences": 2**14,
    "query heads": 512,
    "elements in a head": 1024,
    "sequences times pages in the longest": 2**26,
}
AXES = {
    "NHD": ("pages", "page_size", "kv_heads"),
    "HND": ("pages", "kv_heads", "page_size"),
    "HPND": ("kv_heads", "pages", "page_size"),
    "NH2D": ("pages", "page_size", "kv_heads", 2),
}


def check(call: Call) -> None:
    _shapes(call)
    if reference.query_rows(call.cu_q_lens, len(call.q)) is None:
        raise BadInput(f"cu_q_lens must start at 0, never decrease, and end within q's {len(call.q)} rows")
    _lengths(call)
    _masks(call)
    _pages(calls.canonical(call))


def _shapes(call: Call) -> None:
    total_q, q_heads, head_dim = call.q.shape
    _limit("queries", total_q)
    _limit("query heads", q_heads)
    _limit("elements in a head", head_dim)
    if call.layer is None and call.k_cache.ndim == len(AXES[call.layout]) + 2:
        raise BadInput(f"k_cache has shape {list(call.k_cache.shape)}; give its layer, or its layout if NH2D")
    require("k_cache", call.k_cache, *["layers"] * (call.layer is not None), *AXES[call.layout], head_dim)
    if call.v_cache is not None:
        if call.layout == "NH2D":
            raise BadInput("v_cache is given, but layout NH2D holds K and V in k_cache")
        require("v_cache", call.v_cache, *call.k_cache.shape[:-1], "v_head_dim")
        _limit("elements in a head", call.v_cache.shape[-1])
    if call.v_head_dim and (call.v_head_dim > head_dim or call.layout == "NH2D"):
        raise BadInput(f"v_head_dim is {call.v_head_dim}; it needs so many channels in a k_cache without V")
    if call.layer is not None and not 0 <= call.layer < len(call.k_cache):
        raise BadInput(f"layer is {call.layer}, and k_cache has {len(call.k_cache)} layers")
    _scales(call)
    kv_heads = calls.pools(call)[0].shape[2]
    if q_heads % kv_heads:
        raise BadInput(f"q has {q_heads} heads, no multiple of k_cache's {kv_heads} in layout {call.layout}")

    require("kv_lens", call.kv_lens, "batch")
    batch = len(call.kv_lens)
    _limit("sequences", batch)
    if call.cu_q_lens is None and batch != total_q:
        raise BadInput(f"q has {total_q} rows and kv_lens has {batch}; they must agree, or give cu_q_lens")
    require(
        "page_table", call.page_table, *((batch, "max_pages") if call.page_starts is None else ("entries",))
    )
    per_sequence = call.alibi_slopes is not None and call.alibi_slopes.ndim > 1
    by_head = call.topk_indices is not None and call.topk_indices.ndim > 2
    shapes: dict[str, tuple[int | str, ...]] = {
        "cu_q_lens": (batch + 1,),
        "page_starts": (batch,),
        "q_offsets": (batch,),
        "alibi_slopes": (batch, q_heads) if per_sequence else (q_heads,),
        "key_range": (total_q, 2),
        "tree_mask": (total_q, "n"),
        "sinks": (q_heads,),
        "k_scale": (kv_heads,),
        "v_scale": (kv_heads,),
        "q_scale": (kv_heads,),
        "topk_indices": (total_q, kv_heads, "k") if by_head else (total_q, "k"),
    }
    for name, shape in shapes.items():
        array = getattr(call, name)
        if array is not None and (array.ndim or not name.endswith("_scale")):
            require(name, array, *shape)


def _scales(call: Call) -> None:
    if call.k_cache_scales is None and call.v_cache_scales is None:
        return
    for name in ("k_cache", "v_cache"):
        values, scales = getattr(call, name), getattr(call, f"{name}_scales")
        if values is None:
            continue
        if scales is None:
            raise BadInput(f"{name}_scales is missing; K and V have scales both or neither")
        require(f"{name}_scales", scales, *values.shape[:-1], "groups")
        if values.shape[-1] % scales.shape[-1]:
            raise BadInput(
                f"{name} has {values.shape[-1]} channels, no multiple of {scales.shape[-1]} groups"
            )


def _lengths(call: Call) -> None:
    live, pages = calls.cu_q_lens(call).diff() > 0, calls.page_counts(call)
    room = torch.tensor(call.page_table.shape[-1])
    if call.page_starts is not None:
        room = torch.where(call.page_starts < 0, 0, room - call.page_starts).clamp(min=0)
    if (bad := _first(live & ((call.kv_lens < 0) | (pages > room)))) is not None:
        capacity = int(room.expand_as(pages)[bad]) * calls.pools(call)[0].shape[1]
        raise BadInput(
            f"kv_lens[{bad}] is {int(call.kv_lens[bad])}; sequence {bad} has room for 0 to {capacity}"
        )
    _limit("keys in a sequence", int((call.kv_lens * live).max()))
    _limit("sequences times pages in the longest", len(pages) * int((pages * live).max()))
    if (bad := _first(live & (calls.first_positions(call).abs() > reference.MAX_Q_OFFSET))) is not None:
        raise BadInput(f"q_offsets[{bad}] is beyond 2^29")


def _masks(call: Call) -> None:
    if min(call.reach) < 0:
        raise BadInput("a side of window_size is below -1")
    if call.tree_mask is not None:
        q_lens, columns = calls.cu_q_lens(call).diff(), call.tree_mask.shape[1]
        if (bad := _first(q_lens > columns)) is not None:
            raise BadInput(
                f"sequence {bad} has {int(q_lens[bad])} queries, and tree_mask has {columns} columns"
            )


def _pages(call: Call) -> None:
    (pages, page_size), ranges, table = call.k_cache.shape[:2], calls.key_ranges(call), call.page_table
    outside = (table < 0) | (table >= pages)
    before = torch.nn.functional.pad(outside.cumsum(1, dtype=torch.int32), (1, 0))
    start, end = calls.spans(call)
    sees = end > start
    sequence = ranges.sequence[:, None, None].expand_as(sees)[sees]
    first, last = start[sees] // page_size, (end[sees] - 1) // page_size
    if (row := _first(before[sequence, last + 1] > before[sequence, first])) is not None:
        seen = sequence[row], slice(int(first[row]), None)
        page = int(table[seen][outside[seen]][0])
        raise BadInput(
            f"page_table gives sequence {int(sequence[row])} page {page}, and the pool has {pages} pages"
        )


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None


def _limit(what: str, count: int) -> None:
    if count > LIMITS[what]:
        raise BadInput(f"the call has {count:,} {what}, past the limit of {LIMITS[what]:,}")
