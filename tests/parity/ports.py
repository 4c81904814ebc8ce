"""Attention as someone porting a model might write it, right or with one mistake. It shares no code with
the reference."""

import math

import torch

from parity._src.cases.case import Case

DECODE = Case(
    name="decode",
    kv_lens=(70, 33, 48),
    q_heads=6,
    kv_heads=2,
    head_dim=32,
    page_size=16,
    spare_pages=2,
    spare_columns=1,
)
PREFILL = Case(
    name="prefill",
    kv_lens=(70, 33),
    q_lens=(24, 9),
    q_heads=6,
    kv_heads=2,
    head_dim=32,
    page_size=16,
    spare_pages=2,
    spare_columns=1,
)


def arguments(case):
    inputs = case.inputs()
    names = ("q", "k_cache", "v_cache", "page_table", "kv_lens", "cu_q_lens")
    named = {name: getattr(inputs, name) for name in names} | case.options | inputs.arrays
    return {name: value for name, value in named.items() if value is not None or name == "v_cache"}


def two_pass(scores, v, dtype):
    return scores.softmax(-1).nan_to_num(0) @ v


def online(tile, rounded=lambda x: x):
    """As a tensor-core kernel does it: the weights go into the second product in q's dtype."""

    def algorithm(scores, v, dtype):
        top = torch.full_like(scores[..., :1], -1e30)
        total, weight = 0, 0
        for part, values in zip(scores.split(tile, -1), v.split(tile, -2), strict=True):
            new_top = torch.maximum(top, part.amax(-1, keepdim=True))
            p, decay, top = (part - new_top).exp(), (top - new_top).exp(), new_top
            total = rounded(total * decay + p.to(dtype).float() @ values)
            weight = weight * decay + p.sum(-1, keepdim=True)
        return (total / weight).nan_to_num(0)

    return algorithm


def split(parts, rounded=lambda x: x):
    def algorithm(scores, v, dtype):
        pieces = list(zip(scores.chunk(parts, -1), v.chunk(parts, -2), strict=True))
        weights = torch.stack([part.logsumexp(-1) for part, _ in pieces]).softmax(0).nan_to_num(0)
        outs = torch.stack([rounded(online(64)(*piece, dtype)) for piece in pieces])
        return (weights[..., None] * outs).sum(0)

    return algorithm


def key_by_key_in_bfloat16(scores, v, dtype):
    total, weight = 0, 0
    for p, value in zip(
        (scores - scores.amax(-1, keepdim=True)).exp().split(1, -1), v.split(1, -2), strict=True
    ):
        total, weight = bfloat16(total + p * value), bfloat16(weight + p)
    return total / weight


def bfloat16(x):
    return x.bfloat16().float()


def attend(
    q, k_cache, v_cache, page_table, kv_lens, cu_q_lens=None, *, mistake=None, algorithm=two_pass, **options
):
    """Returns the output and the LSE, computed in float32."""

    def planted(name, wrong, right):
        return wrong if mistake == name else right

    if width := options.get("v_head_dim"):
        v_cache = planted("last channels", k_cache[..., -width:], k_cache[..., :width])
    (_, q_heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    head = torch.arange(q_heads)
    kv_head = planted("heads interleaved", head % kv_heads, head // (q_heads // kv_heads))
    scale = options.get("scale") or head_dim**-0.5
    scale = {"no scale": 1, "scale 3% high": scale * 1.03, "scale 1/d": 1 / head_dim}.get(mistake, scale)
    left, right = options.get("window_size", (-1, -1))
    left = {"window wide": left + 1, "window narrow": left - 1, "no window": -1}.get(mistake, left)
    causal = planted("causal anyway", True, options.get("causal", True) and mistake != "not causal")
    edges = list(range(len(q) + 1)) if cu_q_lens is None else cu_q_lens.tolist()
    out, lse = torch.zeros(*q.shape[:2], v_cache.shape[-1]), torch.full(q.shape[:2], -math.inf)

    for sequence, length in enumerate(kv_lens.tolist()):
        rows, pages = slice(*edges[sequence : sequence + 2]), page_table[sequence]
        count, used = rows.stop - rows.start, -(-length // page_size)
        if not (count and length):
            continue
        pages = planted("pages sorted", pages[:used].sort().values, pages)
        pages = planted("row sorted", pages.sort().values, pages)
        pages = planted(
            "table ignored", (sequence * len(pages) + torch.arange(len(pages))) % len(k_cache), pages
        )
        length = {"short": length - 1, "long": length + 1, "whole pages": used * page_size}.get(
            mistake, length
        )
        k, v = (
            cache[pages].flatten(0, 1).float()
            * planted(f"no {name}", 1, options.get(name, torch.ones(1)).reshape(-1, 1))
            for cache, name in ((k_cache, "k_scale"), (v_cache, "v_scale"))
        )
        k, v = (
            x[: planted("tail not masked", used * page_size, length), kv_head].transpose(0, 1) for x in (k, v)
        )
        key = torch.arange(k.shape[1])
        position = torch.arange(count)[:, None] + planted("top-left", 0, length - count)
        hidden = (key >= length).repeat(count, 1)
        if "tree_mask" in options and mistake != "no tree":
            tree = options["tree_mask"][rows, :count]
            hidden[:, length - count :] |= ~tree
            position = planted("node at its index", position, length - count + tree.sum(1, keepdim=True) - 1)
            key[length - count :] = position[:, 0]
        if (chunk := options.get("attention_chunk")) and mistake != "no chunk":
            hidden |= key // chunk != position // chunk
        if "key_range" in options and mistake != "no range":
            first, end = options["key_range"][rows, :, None].unbind(1)
            hidden |= (key < first) | (key >= end + planted("range inclusive", 1, 0))
        ahead = key - position
        hidden |= causal & (ahead > planted("diagonal", 1, 0))
        hidden |= (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)

        scores = q[rows].float().transpose(0, 1) @ k.mT * scale
        scores = planted("16-bit scores", bfloat16(scores), scores)
        if (cap := options.get("softcap")) and mistake != "no softcap":
            scores = cap * (scores / cap).tanh()
        if "alibi_slopes" in options and mistake != "no alibi":
            scores = scores - options["alibi_slopes"][:, None, None] * ahead.abs()
        scores = scores.masked_fill(hidden, -math.inf)
        if "sinks" in options:
            sinks = options["sinks"][:, None, None].expand(-1, count, planted("sink twice", 2, 1))
            scores, v = torch.cat([scores, sinks], -1), torch.cat([v, 0 * v[:, : sinks.shape[-1]]], 1)
        out[rows], lse[rows] = algorithm(scores, v, q.dtype).transpose(0, 1), scores.logsumexp(-1).T
    return out.to(q.dtype), planted("base 2", lse / math.log(2), lse)
