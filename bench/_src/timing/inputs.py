"""A case's seeded inputs, and the judge of what a backend makes of them."""

import dataclasses
import functools

import torch

from bench._src import row_arrays
from bench._src.backends.backend import OurProblem
from bench._src.shape import FP8, Shape
from bench._src.timing import judging
from parity._tools import Case, Inputs, rule
from torch_ref.peers import Problem

# Powers of two, so that a new token can be taken out of an FP8 pool and appended again without rounding.
SCALES = {"q_scale": 2**-5, "k_scale": 2**-5, "v_scale": 2**-6}


def pose(shape: Shape, device: str) -> tuple[Problem, judging.Judge]:
    shared = ("q_heads", "kv_heads", "head_dim", "page_size", "causal", "window_size", "sinks")
    widths = "v_head_dim", "latent"
    case = Case(
        name=shape.name,
        q_lens=None if shape.decode else shape.q_lens,
        kv_lens=shape.kv_lens,
        softcap=shape.softcap or None,
        alibi="heads" if shape.alibi else None,
        dtype=FP8.get(shape.dtype, shape.dtype),
        kv_dtype=FP8.get(shape.cache_dtype, shape.kv_dtype),
        kv_scales="scalar" if shape.fp8 and not shape.quantized else None,
        scale_groups=1 if shape.quantized else None,
        append=shape.append and shape.quantized,
        gradients="out" if shape.backward else False,
        edits=(_with_exact_scales, functools.partial(_forked, shape)),
        **{
            field: getattr(shape, field) for field in (*shared, *widths, "attention_chunk", "topk_block_size")
        },
    )
    case = dataclasses.replace(
        case,
        spare_pages=max(0, shape.pool_pages - sum(case.page_counts)),
        spare_columns=max(0, shape.table_width - max(case.page_counts)),
    )
    inputs = case.inputs(device)
    inputs.arrays.update({name: torch.from_numpy(x).to(device) for name, x in row_arrays.of(shape).items()})
    arrays = inputs.q, inputs.k_cache, inputs.caches[-1][..., : shape.out_dim], inputs.page_table
    options = case.options
    options.update(inputs.arrays)
    if options.pop("v_head_dim", None):
        options.update(latent=True, v_scale=options.get("k_scale"))
    for field in "append", "packed", "share_prefixes", "batch_invariant", "empty_rows":
        options[field] = getattr(shape, field)
    options.update(token_scales=inputs.scales, new=(inputs.k_new, inputs.v_new))
    problem = OurProblem(*arrays, shape.q_lens, shape.kv_lens, **options)
    if not shape.backward:
        return problem, judging.of_output(rule.expect(case, inputs))
    cotangents = case.cotangents(inputs)
    judge = judging.of_gradients(rule.call_of(case, inputs), cotangents, problem.last_slots(shape.kv_lens))
    return dataclasses.replace(problem, d_out=cotangents.d_out), judge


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
