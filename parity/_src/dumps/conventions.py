"""Restates other libraries' arguments as those of `paged_attention`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.calls import Arguments
from parity._src.cases.case import APPEND_OPTIONS
from parity._src.dumps import empty, gradients, masks, padding, validity, values
from parity._src.dumps.dump import Dump
from parity._src.dumps.shapes import like_output, packed_output, require, take
from torch_ref import reference

CALL_FIELDS = [field.name for field in dataclasses.fields(reference.Call)]
POOL_FIELDS = "k_cache", "v_cache", "k_cache_scales", "v_cache_scales"


def readings(named: Mapping[str, object]) -> list[Dump]:
    return readings_of(*values.typed(named))


def readings_of(given: Arguments, unknown: Mapping[str, object]) -> list[Dump]:
    """The valid calls that these arguments make. Only the order of dense axes can leave more than one."""
    given, unknown = dict(given), dict(unknown)
    if "page_table" in given and _is_dense(given):  # flash-attn's varlen function calls its pools k and v.
        given |= {f"{name}_cache": given.pop(name) for name in "kv" if name in given}
    if "attention_mask" in given and not _is_dense(given):  # A tokenizer's, saved beside a paged call.
        unknown["attention_mask"] = given.pop("attention_mask")
    notes = [f"ignored: {', '.join(unknown)}"] if unknown else []
    if "d_out" not in given and any(
        values.is_of_a_backward(x) and getattr(unknown[x], "ndim", 0) for x in unknown
    ):
        notes.append(f"no gradient was judged: {values.GRADIENTS_NEED}")
    if not take(given, "q").numel():
        return [empty.without_queries(given, notes)]
    empty.make_room_for_keys(given)
    dumps, errors = [], []
    for order, assumed in _axis_orders(given):
        try:
            dump = _read(given, order, [*notes, *assumed])
            if "d_out" in given:
                dump = gradients.added(dump, given, functools.partial(_read, order=order, notes=[]))
            dumps.append(dataclasses.replace(dump, unknown=unknown))
        except BadInput as error:
            errors.append(error)
    if not dumps:
        raise errors[0]
    return dumps


def _axis_orders(given: Arguments) -> Iterator[tuple[Arguments, list[str]]]:
    """The likeliest first, each with what it assumes."""
    if not _is_dense(given) or given["q"].ndim != 4:
        yield {}, []
        return
    transformers = given.get("convention") == "transformers"
    layouts = {"NHD": "tokens, heads", "HND": "heads, tokens"}
    for layout in [given["layout"]] if "layout" in given else sorted(layouts, reverse=not transformers):
        order = {"layout": layout}
        notes = []
        if "layout" not in given:
            notes.append(f"no layout was given; read as {layout}, [batch, {layouts[layout]}, head_dim]")
        # transformers returns tokens first. With as many tokens as heads, the shape does not show it.
        like = like_output(given)
        square = "out" in given and given["out"].shape == like.shape == like.transpose(1, 2).shape
        if layout == "HND" and square and (transformers or "out_name" in given):
            swapped = order | {"out_swapped": True}
            yield swapped, [*notes, f"the output was read as [batch, {layouts['NHD']}, head_dim]"]
        yield order, notes


def _read(given: Arguments, order: Arguments, notes: list[str]) -> Dump:
    given = given | order
    if "out_swapped" in order:
        given["out"] = given["out"].transpose(1, 2)
    dense, flash = _is_dense(given), "cache_seqlens" in given or "cu_seqlens_k" in given
    if "kv_indices" in given and given["kv_indices"].ndim == 3 and "kv_indptr" not in given:
        flash = True
        _from_sparse_flash_mla(given, notes)
    if "dtype" in given:
        _narrow(given, given["dtype"])
    if not dense and "kv_indptr" not in given:
        _from_servers(given, flash)
    q, heads_first = like_output(given), dense and given.get("layout") == "HND"
    if q.ndim == 4:
        _pack_queries(given, heads_first=heads_first)
    elif flash and "lse" in given and given["lse"].shape == q.shape[1::-1]:
        given["lse"] = given["lse"].T
    take(given, "q", "total_q", "q_heads", "head_dim")
    if "out" in given:
        given["out"] = packed_output(given.get("out_name", "out"), given["out"], q, heads_first=heads_first)
    masks.settle_causal(given, notes, default=not flash)

    if dense:
        _from_dense(given)
    elif "kv_indptr" in given:
        _from_flashinfer(given, notes)
    elif flash or "batch" in given:
        _from_flash_attn(given)
    for name in (name for name in masks.NAMES if name in given):
        raise BadInput(f"{name} is not supported here: it needs dense q, k and v of 4 axes")
    if given.get("top_left"):
        given.setdefault("q_offsets", torch.zeros_like(take(given, "kv_lens")))
    if flash and "lse" in given:
        _natural_flash_lse(given, notes)
    return padding.removed(_assembled(given, notes), given)


def _assembled(given: Arguments, notes: list[str]) -> Dump:
    if "kv_cache" in given:
        given["k_cache"] = given.pop("kv_cache")
    fused, layer = given.get("layout") == "NH2D", given.get("layer")
    if take(given, "k_cache").ndim == 4 + fused:
        given.pop("layer", None)  # With no layer axis to index, it only says where the call was made.
    for name in ("page_table", "kv_lens", *(() if fused or given.get("v_head_dim") else ("v_cache",))):
        take(given, name)
    if "q_offsets" in given:
        given["q_offsets"] = torch.atleast_1d(given["q_offsets"])
    if "out" in given:
        given.setdefault("out_dtype", given["out"].dtype)
    if "lse" in given:
        take(given, "out")
        take(given, "lse", *given["q"].shape[:2])
    if "topk_indices" in given and given["topk_indices"].shape[1:-1] == (1,):
        given["topk_indices"] = given["topk_indices"][:, 0]
    for name in ("k_cache", "v_cache"):  # One scale for each token and head needs no axis of groups.
        if (scales := given.get(f"{name}_scales")) is not None and scales.shape == given[name].shape[:-1]:
            given[f"{name}_scales"] = scales[..., None]
    given.setdefault("v_cache", None)
    call = reference.Call(**{name: given[name] for name in CALL_FIELDS if name in given})
    validity.check(call)
    if "k_new" in given or "v_new" in given:
        call = _appended(call, given)
    return Dump(call, given.get("out"), given.get("lse"), given.get("step"), layer, tuple(notes))


def _values_for(k: Tensor, given: Arguments, name: str) -> Tensor:
    return take(given, name, *k.shape[:-1], "v_head_dim")


def _is_dense(given: Arguments) -> bool:
    return ("k" in given or "v" in given) and not given.keys() & {"k_cache", "kv_cache", "kv_pages"}


def _narrow(given: Arguments, dtype: torch.dtype) -> None:
    """Undoes a widening that was done only to save the arrays."""
    for name in ("q", "k", "v", "k_cache", "v_cache", "kv_cache", "kv_pages"):
        if name in given and given[name].itemsize > 1 and f"{name}_scales" not in given:
            narrow = given[name].to(dtype)
            if name == "q" and ((narrow != given[name]) & ~narrow.isnan()).any():
                raise BadInput(f"dtype is {dtype}, but q holds values that it cannot represent")
            given[name] = narrow


def _pack_queries(given: Arguments, *, heads_first: bool) -> None:
    q = take(given, "q", "batch", "tokens", "q_heads", "head_dim")
    given["q"] = (q.transpose(1, 2) if heads_first else q).flatten(0, 1)
    batch, heads = len(q), given["q"].shape[1]
    tokens = len(given["q"]) // batch
    if "lse" in given:
        if given["lse"].shape != (batch, tokens, heads) or tokens == heads:
            given["lse"] = take(given, "lse", batch, heads, tokens).transpose(1, 2)
        given["lse"] = given["lse"].flatten(0, 1)
    topk = given.get("topk_indices")
    if topk is not None and topk.ndim > 2 and topk.shape[:2] == (batch, tokens):
        given["topk_indices"] = topk.flatten(0, 1)
    given["batch"] = batch
    if tokens > 1:
        given["cu_q_lens"] = torch.arange(batch + 1, dtype=torch.int32) * tokens


def _from_dense(given: Arguments) -> None:
    heads_first = given.pop("layout", "NHD") == "HND"
    k = take(given, "k", *["batch"] * ("batch" in given), "tokens", "kv_heads", given["q"].shape[-1])
    k, v = (x.transpose(-3, -2) if heads_first else x for x in (k, _values_for(k, given, "v")))
    if k.ndim == 3 and len(k) == len(given["q"]) and given.get("cu_q_lens", k.new_empty(0)).numel() > 2:
        given.setdefault("cu_kv_lens", given["cu_q_lens"])
    if name := next((name for name in ("cu_seqlens_k", "cu_kv_lens") if name in given), None):
        take(given, "cu_q_lens")
        require("k", k, "total_k", "kv_heads", "head_dim")
        bounds = take(given, name, "batch + 1")
        given.setdefault("kv_lens", bounds.diff())
        _as_single_tokens(given, k, v, bounds[:-1])
        return
    if k.ndim == 3:
        if len(given.setdefault("cu_q_lens", torch.tensor([0, len(given["q"])], dtype=torch.int32))) != 2:
            take(given, "cu_seqlens_k")
        k, v = k[None], v[None]
    require("k", k, given.get("batch", 1), "tokens", "kv_heads", "head_dim")
    masks.restate(given, len(k), len(given["q"]) // len(k), k.shape[1])
    _as_whole_pages(given, k, v, len(k))


def _from_servers(given: Arguments, flash: bool) -> None:
    """vLLM's and SGLang's arrays, and those of JAX's ragged paged attention."""
    if "kv_pages" in given:
        both = take(given, "kv_pages", "pages", "page_size", "2 * kv_heads", "head_dim")
        given |= {"k_cache": both[:, :, 0::2], "v_cache": both[:, :, 1::2]}
    shape = given["kv_cache"].shape if "kv_cache" in given else ()
    if len(shape) == 5 and 2 in shape[:2] and given.get("layout") != "NH2D":
        given["k_cache"], given["v_cache"] = given.pop("kv_cache").unbind(shape.index(2))
    if "k_cache" not in given or given["k_cache"].ndim < 4:
        return
    head_dim = given["k_cache"].shape[-1]
    if given["q"].ndim == 2 and given["q"].shape[1] > head_dim:  # [tokens, heads * head_dim]
        for name in given.keys() & {"q", "k", "v"}:
            if given[name].ndim == 2 and given[name].shape[1] % head_dim == 0:
                given[name] = given[name].unflatten(1, (-1, head_dim))
    # The step's own tokens, which the lengths already count.
    if not flash and all(name in given and given[name].shape[:-2] == (len(given["q"]),) for name in "qkv"):
        given["k_new"], given["v_new"] = given.pop("k"), given.pop("v")
    if "num_seqs" in given and "cu_q_lens" in given:
        bounds = take(given, "cu_q_lens", "batch + 1")
        if not 0 <= given["num_seqs"] < len(bounds):
            raise BadInput(f"num_seqs is {given['num_seqs']}, and cu_q_lens has {len(bounds) - 1} sequences")
        given["cu_q_lens"] = bounds[torch.arange(len(bounds)).clamp(max=given["num_seqs"])]
        given["judged"] = torch.arange(len(given["q"])) < given["cu_q_lens"][-1]


def _from_flash_attn(given: Arguments) -> None:
    batch = len(take(given, "cu_q_lens", "batch + 1")) - 1 if "cu_q_lens" in given else len(given["q"])
    if "cu_seqlens_k" in given:
        given.setdefault("kv_lens", take(given, "cu_seqlens_k", batch + 1).diff())
    if "cache_seqlens" in given:
        lengths = given["cache_seqlens"]
        given["kv_lens"] = lengths.expand(batch) if lengths.ndim == 0 else take(given, "cache_seqlens", batch)
    if "k" in given or "v" in given:  # New tokens, which cache_seqlens does not count.
        take(given, "cache_seqlens")
        k = take(given, "k", batch, "new_tokens", "kv_heads", "head_dim")
        given["k_new"], given["v_new"] = k.flatten(0, 1), _values_for(k, given, "v").flatten(0, 1)
        given["cu_new_lens"] = torch.arange(batch + 1) * k.shape[1]
        given["kv_lens"] = given["kv_lens"] + k.shape[1]
    if "page_table" not in given:
        k = take(given, "k_cache", "batch", "max_len", "kv_heads", "head_dim")
        if len(k) != batch and "cache_batch_idx" not in given:
            raise BadInput(
                f"the tensor page_table is missing, and k_cache has {len(k)} rows for {batch} sequences"
            )
        _as_whole_pages(given, k, _values_for(k, given, "v_cache"), batch)
    elif "cache_leftpad" in given or "cache_batch_idx" in given:
        raise BadInput("cache_leftpad and cache_batch_idx apply only to a cache with no page table")


def _from_sparse_flash_mla(given: Arguments, notes: list[str]) -> None:
    """Its indices are slots of the pool, so every sequence gets the whole pool in order, with no mask."""
    batch, tokens, *_ = take(given, "q", "batch", "tokens", "q_heads", "head_dim").shape
    pages, page_size, *_ = take(given, "k_cache", "pages", "page_size", "kv_heads", "head_dim").shape
    given["topk_indices"] = take(given, "kv_indices", batch, tokens, "k")
    given["page_table"] = torch.arange(pages, dtype=torch.int32).expand(batch, -1)
    given |= {"cache_seqlens": torch.tensor(pages * page_size, dtype=torch.int32), "causal": False}
    notes.append("indices was read as slots of the pool, as FlashMLA takes it")


def _from_flashinfer(given: Arguments, notes: list[str]) -> None:
    if "kv_cache" in given:
        both = take(given, "kv_cache", "pages", 2, "page_size", "kv_heads", "head_dim")
        given["k_cache"], given["v_cache"] = both.unbind(1)
        del given["kv_cache"]
    k = take(given, "k_cache", "pages", "page_size", "kv_heads", "head_dim")
    page_size = k.shape[2 if given.get("layout") == "HND" else 1]
    bounds = take(given, "kv_indptr", "batch + 1")
    pages = bounds.diff().long()
    if page_size == 1:
        given.setdefault("kv_last_page_len", torch.ones_like(pages))
    last = take(given, "kv_last_page_len", "batch")[: len(pages)]  # FlashInfer-Bench's has one more.
    require("kv_last_page_len", last, len(pages))
    if ((pages > 0) & ((last < 1) | (last > page_size))).any():
        raise BadInput(f"kv_last_page_len must lie between 1 and the page size, {page_size}")
    given["kv_lens"] = torch.where(pages == 0, 0, (pages - 1) * page_size + last).clamp(-1, 2**31 - 1).int()
    given["page_table"], given["page_starts"] = take(given, "kv_indices", "entries"), bounds[:-1]
    if "lse" in given:
        given["lse"] = given["lse"].double() * math.log(2)
        notes.append("lse was read in base 2, as FlashInfer gives it")


def _natural_flash_lse(given: Arguments, notes: list[str]) -> None:
    if "alibi_slopes" in given and given["causal"]:
        del given["lse"]
        notes.append("lse was not judged: flash-attn shifts it under causal ALiBi")
    else:  # Version 2 gives +inf to a row with no key.
        given["lse"] = given["lse"].masked_fill(given["lse"].isposinf(), -math.inf)


def _as_whole_pages(given: Arguments, k: Tensor, v: Tensor, batch: int) -> None:
    """Each row of [rows, max_len, kv_heads, head_dim] is one page."""
    given.setdefault("cache_batch_idx", torch.arange(batch, dtype=torch.int32))
    given.setdefault("kv_lens", torch.full((batch,), k.shape[1], dtype=torch.int32))
    rows = take(given, "cache_batch_idx", batch)
    if "cache_leftpad" in given and given["cache_leftpad"].any():
        pads = take(given, "cache_leftpad", batch)
        given["kv_lens"] = take(given, "kv_lens", batch) - pads
        _as_single_tokens(given, k.flatten(0, 1), v.flatten(0, 1), rows * k.shape[1] + pads)
    else:
        given |= {"k_cache": k, "v_cache": v, "page_table": rows[:, None]}


def _as_single_tokens(given: Arguments, k: Tensor, v: Tensor, starts: Tensor) -> None:
    """Each token of [tokens, kv_heads, head_dim] is one page."""
    table = torch.arange(len(k), dtype=torch.int32)
    given |= {"k_cache": k[:, None], "v_cache": v[:, None], "page_table": table, "page_starts": starts}


def _appended(call: reference.Call, given: Arguments) -> reference.Call:
    """The same whether the caches were saved before the append or after it."""
    bounds = given.get("cu_new_lens", call.cu_q_lens)
    rows = int(given["cu_new_lens"][-1]) if "cu_new_lens" in given else len(call.q)
    k, v = calls.pools(call)
    k_new = take(given, "k_new", rows, *k.shape[2:])
    v_new = None if call.v_head_dim else take(given, "v_new", rows, *v.shape[2:])
    copies = {name: x.clone() for name in POOL_FIELDS if (x := getattr(call, name)) is not None}
    named = calls.arguments(dataclasses.replace(call, **copies))
    caches = reference.append_kv(
        named["k_cache"],
        named["v_cache"],
        k_new,
        v_new,
        call.page_table,
        call.kv_lens,
        bounds,
        **{name: getattr(call, name) for name in APPEND_OPTIONS},
    )
    appended = reference.call_of(call.q, *caches, call.page_table, call.kv_lens)
    return dataclasses.replace(call, **{name: getattr(appended, name) for name in POOL_FIELDS})
