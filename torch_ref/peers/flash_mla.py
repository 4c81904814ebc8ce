"""FlashMLA on a bfloat16 latent pool: its dense decode, and the sparse kernel that takes any batch."""

import functools

import torch

from torch_ref.peers.peer import Peer, Prepared, needs_ampere, needs_module, no_append, repaged_to
from torch_ref.peers.problem import Problem

PAGE_SIZE = 64
WIDTHS = (576, 512)
CAPABILITIES = (9, 10)


def obstacle(device: torch.device) -> str | None:
    if not needs_ampere(device) and torch.cuda.get_device_capability(device)[0] not in CAPABILITIES:
        return "needs compute capability 9.x or 10.x"
    return needs_ampere(device) or needs_module("flash_mla", "FlashMLA")


def prepare(problem: Problem) -> Prepared:
    problem.allow("a latent pool", "top-k")
    widths = problem.q.shape[-1], problem.v_cache.shape[-1]
    if not problem.latent or widths != WIDTHS or problem.k_cache.shape[2] > 1 or problem.windowed:
        raise NotImplementedError("it takes only one latent head of 576 with a V of 512, and no window")
    scale = widths[0] ** -0.5 if problem.scale is None else problem.scale
    if problem.topk_indices is None:
        return dense(problem, scale)
    return sparse(problem, problem.topk_indices, scale)


def dense(problem: Problem, scale: float) -> Prepared:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    if problem.ragged_q:
        raise NotImplementedError("its dense kernel needs as many queries in every sequence")
    paged, kv_lens = problem.repaged(PAGE_SIZE), problem.int32(problem.kv_lens)
    call = functools.partial(
        flash_mla_with_kvcache,
        problem.batched(problem.q),
        paged.k_cache,
        paged.page_table,
        kv_lens,
        WIDTHS[1],
        *get_mla_metadata(kv_lens, problem.q_lens[0] * problem.q.shape[1], 1),
        softmax_scale=scale,
        causal=problem.causal,
    )
    differences = (*repaged_to(PAGE_SIZE, problem), *no_append(problem), "planned beforehand")
    return Prepared(call, lambda results: results[0].flatten(0, 1), differences)


def sparse(problem: Problem, indices: torch.Tensor, scale: float) -> Prepared:
    from flash_mla import flash_mla_sparse_fwd

    if problem.topk_block_size > 1:
        raise NotImplementedError("it selects single tokens")
    # It takes slots of the pool, and applies no mask.
    sequence, position = (each[:, None] for each in problem.last_tokens(problem.q_lens))
    end = position + 1 if problem.causal else problem.int32(problem.kv_lens)[sequence]
    seen, size = (indices >= 0) & (indices < end), problem.page_size
    slots = problem.page_table[sequence, indices.where(seen, 0) // size] * size + indices % size
    arguments = problem.q, problem.k_cache.flatten(0, 1), slots.where(seen, -1)[:, None], scale, WIDTHS[1]
    call = functools.partial(flash_mla_sparse_fwd, *arguments)
    return Prepared(call, lambda results: results[0], ("indices translated beforehand", *no_append(problem)))


FLASH_MLA = Peer("flash-mla", obstacle, prepare)
