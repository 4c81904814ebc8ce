"""A case's seeded inputs, and the answer that the reference gives for them."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from bench._src.backends.backend import OurProblem
from bench._src.shape import FP8, Shape
from parity._tools import Case, Inputs, rule
from torch_ref.peers import Problem

# Powers of two, so that a new token can be taken out of an FP8 pool and appended again without rounding.
SCALES = {"k_scale": 2**-5, "v_scale": 2**-6}


def pose(shape: Shape, device: str) -> tuple[Problem, rule.Expectation]:
    shared = ("q_heads", "kv_heads", "head_dim", "page_size", "dtype", "causal", "window_size", "sinks")
    widths = "v_head_dim", "latent"
    case = Case(
        name=shape.name,
        q_lens=None if shape.decode else shape.q_lens,
        kv_lens=shape.kv_lens,
        softcap=shape.softcap or None,
        alibi="heads" if shape.alibi else None,
        kv_dtype=FP8.get(shape.cache_dtype),
        kv_scales="scalar" if shape.fp8 else None,
        edits=(_with_exact_scales, functools.partial(_forked, shape)),
        **{field: getattr(shape, field) for field in (*shared, *widths, "attention_chunk")},
    )
    case = dataclasses.replace(
        case,
        spare_pages=max(0, shape.pool_pages - sum(case.page_counts)),
        spare_columns=max(0, shape.table_width - max(case.page_counts)),
    )
    inputs = case.inputs(device)
    inputs.arrays.update({name: mask.to(device) for name, mask in _row_masks(shape)})
    arrays = inputs.q, inputs.k_cache, inputs.caches[-1][..., : shape.out_dim], inputs.page_table
    options = case.options
    options.update(inputs.arrays)
    if options.pop("v_head_dim", None):
        options.update(latent=True, v_scale=options.get("k_scale"))
    options.update(share_prefixes=shape.share_prefixes, empty_rows=shape.empty_rows)
    problem = OurProblem(*arrays, shape.q_lens, shape.kv_lens, append=shape.append, **options)
    return problem, rule.expect(case, inputs)


def _forked(shape: Shape, _: Case, inputs: Inputs) -> Inputs:
    table, shared = inputs.page_table.clone(), shape.shared_pages
    first = torch.arange(shape.batch, device=table.device) // shape.forks * shape.forks
    table[:, :shared] = table[first, :shared]
    return dataclasses.replace(inputs, page_table=table)


def _row_masks(shape: Shape) -> Iterator[tuple[str, torch.Tensor]]:
    if not (shape.tree or shape.range_block):
        return
    token = depth = torch.cat([torch.arange(q_len) for q_len in shape.q_lens])
    if shape.tree:
        nodes = torch.eye(max(shape.q_lens), dtype=torch.bool)
        for node in range(1, len(nodes)):
            nodes[node] |= nodes[(node - 1) // 2]
        depth = nodes[token].sum(1) - 1
        yield "tree_mask", nodes[token]
    if block := shape.range_block:
        prefix = torch.tensor([kv - q for q, kv in shape.lengths]).repeat_interleave(
            torch.tensor(shape.q_lens)
        )
        end = ((prefix + depth) // block + 1) * block
        yield "key_range", torch.stack([0 * end, end], 1).int()


def _with_exact_scales(_: Case, inputs: Inputs) -> Inputs:
    scales = {
        name: torch.full_like(array, SCALES[name]) for name, array in inputs.arrays.items() if name in SCALES
    }
    return dataclasses.replace(inputs, arrays=inputs.arrays | scales)
