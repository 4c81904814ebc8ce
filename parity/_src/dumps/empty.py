"""Calls with no queries or no keys. The rest of the reader takes no axis of size 0."""

import torch

from parity._src.calls import Arguments
from parity._src.dumps.dump import Dump
from parity._src.dumps.shapes import like_output, require
from torch_ref.reference import Call


def without_queries(given: Arguments, notes: list[str]) -> Dump:
    """Only the output's shape can be wrong."""
    q = given["q"].new_zeros(0, 1, 1)
    if "out" in given:
        require(given.get("out_name", "out"), given["out"], *like_output(given).shape)
    pool, zeros = q.new_zeros(1, 1, 1, 1), torch.zeros(2, dtype=torch.int32)
    call = Call(q, pool, pool, zeros[None], zeros[:1], zeros)
    out = q if "out" in given else None
    return Dump(call, out, None, given.get("step"), given.get("layer"), (*notes, "q has no rows"))


def make_room_for_keys(given: Arguments) -> None:
    """Gives an empty pool or table one entry, which no valid length reaches."""
    paged = "k_cache" in given or "kv_cache" in given
    for name in ("k", "v", "k_new", "v_new", "k_cache", "v_cache", "kv_cache", "page_table", "kv_indices"):
        if name not in given or given[name].numel():
            continue
        array = given.pop(name)
        if name.endswith("_new") or (paged and name in ("k", "v")):  # Nothing is appended.
            continue
        given[name] = array.new_full([max(size, 1) for size in array.shape], -1)
        if "page_table" in given:
            given["page_table"] = torch.full_like(given["page_table"], -1)
        elif "cu_seqlens_k" not in given:
            given.setdefault("kv_lens", torch.zeros(len(given["q"]) if given["q"].ndim == 4 else 1).int())
