"""The usual mistakes, each as the call that a kernel which makes it really answers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from parity._src import calls
from parity._src.diagnosis import scale_fit
from parity._src.diagnosis.judging import Claim
from torch_ref import scaled
from torch_ref.reference import Call

# A phrase that follows "attention with", and what would be true if that were the mistake.
Guesses = Iterator[tuple[str, Claim]]


def _causal_alignment(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.reach != (math.inf, math.inf):
        top_left = torch.zeros_like(claim.call.kv_lens)
        yield "the mask aligned top-left: query i sits at position i", _with(claim, q_offsets=top_left)
    if claim.call.q_offsets is not None:
        yield "the mask aligned bottom-right, whatever q_offsets says", _with(claim, q_offsets=None)


def _causal_missing(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.causal:
        left, right = claim.call.window_size
        for side in {right, -1}:
            yield "no causal mask", _with(claim, causal=False, window_size=(left, side))


def _scale(claim: Claim, probe: Tensor) -> Guesses:
    right, head_dim = claim.call.softmax_scale, claim.call.q.shape[-1]
    familiar = {
        "no scale at all": 1.0,
        "1 / sqrt(head_dim)": head_dim**-0.5,
        "1 / head_dim": 1 / head_dim,
        "the scale applied twice": right**2,
        "the scale times log2(e)": right / math.log(2),
        "the scale times ln 2": right * math.log(2),
    }
    for estimate in scale_fit.estimates(claim, probe):
        near = [
            (f" ({name})", scale)
            for name, scale in familiar.items()
            if math.isclose(scale, estimate, rel_tol=2e-3)
        ]
        for name, scale in [*near, ("", estimate)]:
            yield f"scale {scale:.5g}{name} in place of {right:.5g}", _with(claim, scale=scale)


def _gqa_order(claim: Claim, _: Tensor) -> Guesses:
    q_heads, kv_heads = claim.call.q.shape[1], claim.call.k_cache.shape[2]
    if 1 < kv_heads < q_heads:
        order = torch.arange(q_heads).reshape(-1, kv_heads).T.flatten()
        yield (
            f"query head h on KV head h mod {kv_heads}, in place of h // {q_heads // kv_heads}",
            Claim(calls.of_heads(claim.call, order, slice(None)), claim.out, claim.lse, order),
        )


def _window(claim: Claim, _: Tensor) -> Guesses:
    given = claim.call.window_size
    lefts, rights = ([side] if side == -1 else [side, side - 1, side + 1, -1] for side in given)
    for window in dict.fromkeys(itertools.product(lefts, rights[:1] if claim.call.causal else rights)):
        if window != given:
            name = (
                "no window"
                if window[0] == -1 and (claim.call.causal or window[1] == -1)
                else f"window {window}"
            )
            yield f"{name} in place of {given}", _with(claim, window_size=window)


def _length(claim: Claim, _: Tensor) -> Guesses:
    call = claim.call
    (pages, page_size), lengths = call.k_cache.shape[:2], call.kv_lens
    capacity = call.page_table.shape[1] * page_size
    wrong = {"one key short": lengths - 1, "one key too long": lengths + 1}
    if page_size > 1:
        wrong["rounded up to whole pages"] = calls.page_counts(call) * page_size
        wrong["rounded down to whole pages"] = lengths // page_size * page_size
    wrong["that leave out the queries' own tokens"] = lengths - calls.cu_q_lens(call).diff()
    for name, kv_lens in wrong.items():
        # Padding may or may not be spared, and the causal edge may or may not move with the length.
        for spared, q_offsets in itertools.product(
            (True, False), (call.q_offsets, calls.first_positions(call))
        ):
            if spared or (lengths == 0).any():
                changed = torch.where((lengths == 0) & spared, 0, kv_lens.clamp(0, capacity))
                table = call.page_table % pages
                yield f"lengths {name}", _with(claim, kv_lens=changed, q_offsets=q_offsets, page_table=table)


def _page_table(claim: Claim, _: Tensor) -> Guesses:
    table, pages, counts = claim.call.page_table, len(claim.call.k_cache), calls.page_counts(claim.call)
    batch, width = table.shape
    column = torch.arange(width)
    for name, order in {
        "each sequence's pages sorted": torch.where(column < counts[:, None], table, pages).sort().values,
        "each row of the table sorted": table.sort().values,
        "sequence b starting at page b * max_pages": torch.arange(batch)[:, None] * width + column,
        "one sequence after another": (counts.cumsum(0) - counts)[:, None] + column,
        "every sequence starting at page 0": column.expand(batch, -1),
        "on from each sequence's first page": table[:, :1] + column,
    }.items():
        for inside in (order % pages, order.clamp(0, pages - 1))[: 1 + bool((order >= pages).any())]:
            yield f"pages read in pool order ({name})", _with(claim, page_table=inside)


def _lse_base(claim: Claim, _: Tensor) -> Guesses:
    if claim.lse is not None:
        for name, factor in (
            ("a base-2 LSE", math.log(2)),
            ("a natural LSE where base 2 is due", 1 / math.log(2)),
        ):
            yield name, dataclasses.replace(claim, lse=claim.lse.double() * factor)


def _causal_extra(claim: Claim, _: Tensor) -> Guesses:
    if not claim.call.causal:
        yield "a causal mask, which the call does not ask for", _with(claim, causal=True)


def _causal_diagonal(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.causal:
        ahead = (claim.call.window_size[0], 1)
        yield "each query seeing the next key too", _with(claim, causal=False, window_size=ahead)


def _softcap(claim: Claim, _: Tensor) -> Guesses:
    if cap := claim.call.softcap:
        yield "no softcap", _with(claim, softcap=None)
        if scale := abs(claim.call.softmax_scale):
            yield "the softcap applied before the scale", _with(claim, softcap=cap * scale)


def _alibi(claim: Claim, _: Tensor) -> Guesses:
    if (slopes := claim.call.alibi_slopes) is not None:
        yield "no ALiBi", _with(claim, alibi_slopes=None)
        yield "ALiBi of the opposite sign", _with(claim, alibi_slopes=-slopes)
        yield "ALiBi added before the scale", _with(claim, alibi_slopes=slopes * claim.call.softmax_scale)


def _sinks(claim: Claim, _: Tensor) -> Guesses:
    if (sinks := claim.call.sinks) is not None:
        yield "no sinks", _with(claim, sinks=None)
        yield "the sinks multiplied by the scale", _with(claim, sinks=sinks * claim.call.softmax_scale)
        for times in (2, 3, 4, 8):
            yield f"each sink counted {times} times", _with(claim, sinks=sinks.double() + math.log(times))


def _kv_scale(claim: Claim, _: Tensor) -> Guesses:
    given = [name for name in ("k_scale", "v_scale", "q_scale") if getattr(claim.call, name) is not None]
    for names in (names for n in (1, 2, 3) for names in itertools.combinations(given, n)):
        yield f"{' and '.join(names)} left out", _with(claim, **dict.fromkeys(names))
    if given[:2] == ["k_scale", "v_scale"]:
        yield (
            "k_scale and v_scale swapped",
            _with(claim, k_scale=claim.call.v_scale, v_scale=claim.call.k_scale),
        )


def _chunk(claim: Claim, _: Tensor) -> Guesses:
    if chunk := claim.call.attention_chunk:
        yield "attention_chunk ignored", _with(claim, attention_chunk=None)
        window = chunk - 1, claim.call.window_size[1]
        yield "a sliding window in place of the chunk", _with(claim, attention_chunk=None, window_size=window)


def _key_range(claim: Claim, _: Tensor) -> Guesses:
    if (ranges := claim.call.key_range) is not None:
        yield "key_range ignored", _with(claim, key_range=None)
        yield "the end of each key_range included", _with(claim, key_range=ranges + torch.tensor([0, 1]))


def _tree(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.tree_mask is not None:
        yield "tree_mask ignored: the nodes run as one chain", _with(claim, tree_mask=None)


class _PositionsByIndex(Call):
    """The tree hides the right nodes, and every other mask and ALiBi take them for a chain."""

    def mask(self, rows: Tensor, token: Tensor, first: int, key: Tensor) -> tuple[Tensor, Tensor]:
        call = Call(**vars(self))
        visible, ahead = dataclasses.replace(call, tree_mask=None).mask(rows, token, first, key)
        only_tree = dataclasses.replace(call, window_size=(-1, -1), attention_chunk=None, key_range=None)
        return visible & only_tree.mask(rows, token, first, key)[0], ahead


def _tree_position(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.tree_mask is not None:
        phrase = "each node's position taken from its index, in place of its depth"
        yield phrase, dataclasses.replace(claim, call=_PositionsByIndex(**vars(claim.call)))


def _latent(claim: Claim, _: Tensor) -> Guesses:
    if width := claim.call.v_head_dim:
        last = {"v_cache": claim.call.k_cache[..., -width:], "v_scale": claim.call.pool_scales[1]}
        if (scales := claim.call.k_cache_scales) is not None:
            last["v_cache_scales"] = scaled.per_channel(scales, claim.call.k_cache.shape[-1])[..., -width:]
        yield "V taken from K's last channels, in place of its first", _with(claim, v_head_dim=None, **last)


def _topk_ignored(claim: Claim, _: Tensor) -> Guesses:
    if claim.call.topk_indices is not None:
        table = claim.call.page_table % len(claim.call.k_cache)
        yield "the indices ignored: no top-k", _with(claim, topk_indices=None, page_table=table)


def _topk_slots(claim: Claim, _: Tensor) -> Guesses:
    if (call := claim.call).topk_indices is not None:
        (pages, page_size), batch = call.k_cache.shape[:2], len(call.kv_lens)
        phrase = "physical slots taken for positions: the indices go to the pool without the page table"
        in_order = (torch.arange(max(pages, call.page_table.shape[1])) % pages).expand(batch, -1)
        yield phrase, _with(claim, page_table=in_order)
        unmasked = {
            "kv_lens": torch.full((batch,), pages * page_size),
            "causal": False,
            "window_size": (-1, -1),
        }
        yield f"{phrase} or a mask, as in FlashMLA", _with(claim, page_table=in_order, **unmasked)


def _topk_entries(claim: Claim, _: Tensor) -> Guesses:
    if (listed := (call := claim.call).topk_indices) is None:
        return
    ordered, table = listed.sort().values, call.page_table % len(call.k_cache)
    repeated = torch.nn.functional.pad(ordered.diff() == 0, (1, 0))
    last = (call.kv_lens[calls.key_ranges(call).sequence] - 1) // call.topk_block_size
    last = last.reshape(-1, *[1] * (listed.ndim - 1))
    wrong = {
        "a repeated index counted once": ordered.masked_fill(repeated, -1),
        "a negative index read as 0": listed.clamp(min=0),
        "an index of -1 read as the last": torch.where(listed == -1, last, listed),
        "an index past the length read as the last": listed.minimum(last),
        "the indices clamped into the sequence": listed.minimum(last).clamp(min=0),
        "each list cut at its first negative index": listed.masked_fill((listed < 0).cumsum(-1) > 0, -1),
    }
    if listed.ndim == 3:
        wrong["the first KV head's indices used for all"] = listed[:, 0]
    for phrase, indices in wrong.items():
        yield phrase, _with(claim, topk_indices=indices, page_table=table)
    if call.topk_block_size > 1:
        yield "the indices read as keys, not blocks", _with(claim, topk_block_size=1, page_table=table)


def _scales_ignored(claim: Claim, _: Tensor) -> Guesses:
    for whose, guess in _with_scales(claim, torch.ones_like):
        yield f"{whose} scales ignored", guess


def _scales_misplaced(claim: Claim, _: Tensor) -> Guesses:
    if (call := claim.call).k_cache_scales is None:
        return
    wrong: dict[str, Callable[[Tensor], Tensor]] = {
        "another head: the first": lambda x: x[:, :, :1].expand_as(x),
        "another head: the next": lambda x: x.roll(-1, 2),
        "another head: the one before": lambda x: x.roll(1, 2),
        "another token: the next in the pool": lambda x: x.flatten(0, 1).roll(-1, 0).view_as(x),
        "another token: the one before in the pool": lambda x: x.flatten(0, 1).roll(1, 0).view_as(x),
        "another token: the first of its page": lambda x: x[:, :1].expand_as(x),
        "another token and head: those two axes are swapped": _heads_and_tokens_swapped,
        "another group of channels: the first": lambda x: x[..., :1],
    }
    for phrase, change in wrong.items():
        for whose, guess in _with_scales(claim, change):
            yield f"{whose} scale taken from {phrase}", guess
    if call.v_cache_scales is not None and call.v_cache_scales.shape == call.k_cache_scales.shape:
        swapped = {"k_cache_scales": call.v_cache_scales, "v_cache_scales": call.k_cache_scales}
        yield "K's and V's scales swapped", _with(claim, **swapped)
        yield "K's scales used for V too", _with(claim, v_cache_scales=call.k_cache_scales)


def _heads_and_tokens_swapped(scales: Tensor) -> Tensor:
    pages, page_size, kv_heads, groups = scales.shape
    return scales.reshape(pages, kv_heads, page_size, groups).transpose(1, 2)


def _with_scales(claim: Claim, change: Callable[[Tensor], Tensor]) -> Guesses:
    """With those of K changed, those of V, and both."""
    given = [x for x in ("k_cache_scales", "v_cache_scales") if getattr(claim.call, x) is not None]
    for names in (names for n in (1, 2) for names in itertools.combinations(given, n)):
        whose = " and ".join(f"{name[0].upper()}'s" for name in names)
        yield whose, _with(claim, **{name: change(getattr(claim.call, name)) for name in names})


def _with(claim: Claim, **changes: Any) -> Claim:
    return dataclasses.replace(claim, call=dataclasses.replace(claim.call, **changes))


# By cause, in the order of precedence. Each takes the claim and a few of its rows that are cheap to work on.
MISTAKES: dict[str, Callable[[Claim, Tensor], Guesses]] = {
    "causal_alignment": _causal_alignment,
    "causal_missing": _causal_missing,
    "scale": _scale,
    "gqa_order": _gqa_order,
    "window": _window,
    "length": _length,
    "topk_ignored": _topk_ignored,
    "topk_slots": _topk_slots,
    "topk_entries": _topk_entries,
    "page_table": _page_table,
    "lse_base": _lse_base,
    "causal_extra": _causal_extra,
    "causal_diagonal": _causal_diagonal,
    "softcap": _softcap,
    "alibi": _alibi,
    "sinks": _sinks,
    "kv_scale": _kv_scale,
    "chunk": _chunk,
    "key_range": _key_range,
    "tree": _tree,
    "tree_position": _tree_position,
    "latent": _latent,
    "scales_ignored": _scales_ignored,
    "scales_misplaced": _scales_misplaced,
}
