"""A case's seeded inputs, and the answer that the reference gives for them."""

import dataclasses
import functools

import torch

from bench._src.backends.backend import SharedPrefixes
from bench._src.shape import FP8, Shape
from parity._tools import Case, Inputs, rule
from torch_ref.peers import Problem

# Powers of two, so that a new token can be taken out of an FP8 pool and appended again without rounding.
SCALES = {"k_scale": 2**-5, "v_scale": 2**-6}


def pose(shape: Shape, device: str) -> tuple[Problem, rule.Expectation]:
    shared = ("q_heads", "kv_heads", "head_dim", "page_size", "dtype", "causal", "window_size", "sinks")
    case = Case(
        name=shape.name,
        q_lens=None if shape.decode else shape.q_lens,
        kv_lens=shape.kv_lens,
        softcap=shape.softcap or None,
        alibi="heads" if shape.alibi else None,
        kv_dtype=FP8.get(shape.cache_dtype),
        kv_scales="scalar" if shape.fp8 else None,
        edits=(_with_exact_scales, functools.partial(_forked, shape)),
        **{field: getattr(shape, field) for field in shared},
    )
    case = dataclasses.replace(
        case,
        spare_pages=max(0, shape.pool_pages - sum(case.page_counts)),
        spare_columns=max(0, shape.table_width - max(case.page_counts)),
    )
    inputs = case.inputs(device)
    k_cache, v_cache = inputs.caches
    arrays = inputs.q, k_cache, v_cache, inputs.page_table
    options = case.options
    options.update(inputs.arrays)
    kind = SharedPrefixes if shape.share_prefixes else Problem
    problem = kind(*arrays, shape.q_lens, shape.kv_lens, append=shape.append, **options)
    return problem, rule.expect(case, inputs)


def _forked(shape: Shape, _: Case, inputs: Inputs) -> Inputs:
    table, shared = inputs.page_table.clone(), shape.shared_pages
    first = torch.arange(shape.batch, device=table.device) // shape.forks * shape.forks
    table[:, :shared] = table[first, :shared]
    return dataclasses.replace(inputs, page_table=table)


def _with_exact_scales(_: Case, inputs: Inputs) -> Inputs:
    scales = {
        name: torch.full_like(array, SCALES[name]) for name, array in inputs.arrays.items() if name in SCALES
    }
    return dataclasses.replace(inputs, arrays=inputs.arrays | scales)
