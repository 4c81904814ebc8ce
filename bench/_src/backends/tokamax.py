"""tokamax's attention on packed sequences. Its public function only pads, so this calls the op behind it."""

import functools
import importlib

import numpy as np
import torch
from jax import Array

from bench._src.backends import jitted_step
from torch_ref.peers import Peer, Prepared, Problem, needs_ampere, needs_module

MODULE = "tokamax._src.ops.attention.api"


def obstacle(device: torch.device) -> str | None:
    return needs_ampere(device) or needs_module(MODULE, "tokamax")


def prepare(problem: Problem, *, implementation: str) -> Prepared:
    problem.allow("softcap", "a V unlike K", "packed K and V")
    if not problem.packed:
        raise NotImplementedError("it takes only packed K and V")
    api = importlib.import_module(MODULE)
    if implementation not in api.IMPLEMENTATIONS:
        raise NotImplementedError(f"its {implementation} implementation cannot be imported")
    is_causal = problem.causal and problem.q_lens == problem.kv_lens  # Its diagonal starts at the top left.
    # Sequences of one length are a batch, and others one long row in which each query has its range of keys.
    batch = 1 if problem.ragged else problem.batch
    start, end = (each[: len(each) // batch] for each in _key_ranges(problem))
    ranges = {"k_start": start} if start.any() else {}
    if not is_causal and (end < sum(problem.kv_lens) // batch).any():
        ranges["k_end"] = end

    def attend(q: Array, k: Array, v: Array, **ranges: Array) -> Array:
        out = api.IMPLEMENTATIONS[implementation](
            *(x.reshape(batch, -1, *x.shape[1:]) for x in (q, k, v)),
            mask=api.base.Mask(is_causal=is_causal, **ranges),
            logits_scale=q.shape[-1] ** -0.5 if problem.scale is None else problem.scale,
            logits_soft_cap=problem.softcap,
        )
        return out.reshape(problem.out_shape)

    return jitted_step.packed(attend, problem, {name: problem.int32(each) for name, each in ranges.items()})


def _key_ranges(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the rows of packed K that it sees."""
    sequence, position = (each.cpu().numpy() for each in problem.last_tokens(problem.q_lens))
    kv_lens = np.array(problem.kv_lens)
    first, length = (np.cumsum(kv_lens) - kv_lens)[sequence], kv_lens[sequence]
    left, right = (length if side < 0 else np.minimum(side, length) for side in problem.window_size)
    end = np.minimum(position + 1 + (0 if problem.causal else right), length)
    return first + np.maximum(position - left, 0), first + end


SETTINGS = tuple(
    Peer("tokamax", obstacle, functools.partial(prepare, implementation=name), label)
    for name, label in (("mosaic_gpu", "Mosaic GPU"), ("triton", "Triton"))
)
