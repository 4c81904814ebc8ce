"""The paged decode kernel that JAX shipped, on its Triton backend, until version 0.12.1."""

import functools
import importlib

import torch

from bench._src.backends import jitted_step
from parity._tools import bridge
from torch_ref.peers import Peer, Prepared, Problem, needs_ampere, needs_module, no_append

MODULE = "jax.experimental.pallas.ops.gpu.paged_attention"
KEYS_PER_TILE = 128  # Its default of eight pages would overflow shared memory with pages of 64 tokens.


def obstacle(device: torch.device) -> str | None:
    return needs_ampere(device) or needs_module(MODULE, "jax 0.11")


def prepare(problem: Problem, *, blocks: int) -> Prepared:
    problem.allow()
    if not problem.decode or problem.windowed:
        raise NotImplementedError("it only decodes, and has no window")
    (_, _, kv_heads, head_dim), width = problem.k_cache.shape, problem.page_table.shape[1]
    # Splits and tiles must divide the table, and Triton's arrays must have powers of two for sizes.
    columns, tile_pages = _power_of_two(width), _power_of_two(KEYS_PER_TILE // problem.page_size)
    splits = min(_power_of_two(blocks // (problem.batch * kv_heads)), max(1, columns // tile_pages))
    arrays = (
        problem.q * (head_dim**-0.5 if problem.scale is None else problem.scale),
        problem.k_cache.permute(2, 0, 1, 3),
        problem.v_cache.permute(2, 0, 1, 3),
        torch.nn.functional.pad(problem.page_table.clamp(min=0), (0, columns - width)),
        problem.int32(problem.kv_lens),
    )
    differences = ("queries scaled beforehand", "pool with heads first", *no_append(problem))
    return jitted_step.prepared(
        _kernel(tile_pages, splits), *map(bridge.to_jax, arrays), differences=differences
    )


@functools.cache
def _kernel(tile_pages: int, splits: int) -> jitted_step.Program:
    kernel = importlib.import_module(MODULE).paged_attention
    return jitted_step.jit(functools.partial(kernel, pages_per_compute_block=tile_pages, k_splits=splits))


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


SETTINGS = tuple(
    Peer(
        "jax-triton", obstacle, functools.partial(prepare, blocks=blocks), f"split into about {blocks} blocks"
    )
    for blocks in (512, 128, 2048)
)
