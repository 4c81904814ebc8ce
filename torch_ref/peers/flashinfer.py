"""FlashInfer's paged wrappers, which plan on the host and compile a kernel in the first plan of each kind."""

import functools
from collections.abc import Callable

import torch

from torch_ref.peers.peer import Peer, Prepared, needs_ampere, needs_module, no_append
from torch_ref.peers.problem import Problem

WORKSPACE_BYTES = 512 * 2**20  # For the parts of split sequences.


def obstacle(device: torch.device) -> str | None:
    return needs_ampere(device) or needs_module("flashinfer", "flashinfer-python")


def hopper_obstacle(device: torch.device) -> str | None:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return obstacle(device) or (None if hopper else "needs a Hopper GPU")


def prepare(problem: Problem, *, backend: str, tensor_cores: bool = True) -> Prepared:
    import flashinfer

    (_, q_heads, head_dim), (_, page_size, kv_heads, _) = problem.q.shape, problem.k_cache.shape
    if problem.latent and tensor_cores:
        return prepare_latent(problem, backend)
    problem.allow("softcap", "an FP8 pool", "key ranges", "a tree")  # Its ALiBi takes no slopes but its own.
    custom = problem.key_range is not None or problem.tree_mask is not None
    if custom and not (backend == "fa2" and tensor_cores):
        raise NotImplementedError("its adapter gives a custom mask only to the fa2 backend's prefill")
    left, right = (-1, -1) if custom else problem.window_size
    if right >= 0 and not problem.causal:
        raise NotImplementedError("its window has no right edge")
    if not (tensor_cores or (problem.decode and q_heads // kv_heads <= 4)):
        raise NotImplementedError("CUDA cores suit only decode with a small GQA group")

    paged = problem.repaged(page_size)  # A pool of its own to append to.
    pages = indptr, indices, last_page_len = page_lists(paged)
    sizes = q_heads, kv_heads, head_dim, page_size
    options: dict[str, object] = {
        "sm_scale": problem.scale,
        "window_left": left,
        "q_data_type": problem.q.dtype,
    }
    options |= {"kv_data_type": problem.k_cache.dtype, "logits_soft_cap": problem.softcap}
    scales = {name: scale.item() for name, scale in problem.arrays.items() if name.endswith("_scale")}
    scratch = workspace(problem.q.device)
    # `plan` reads the lengths on the host, and would wait for the GPU if they were there.
    on_host = indptr.cpu(), indices, last_page_len.cpu()
    if problem.decode and not custom:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "NHD", use_tensor_cores=tensor_cores, backend=backend
        )
        plan = functools.partial(wrapper.plan, *on_host, *sizes, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, "NHD", backend=backend)
        cu_q_lens = problem.cumulative(problem.q_lens).cpu()
        options |= {"custom_mask": problem.dense_mask()} if custom else {}
        plan = functools.partial(wrapper.plan, cu_q_lens, *on_host, *sizes, causal=problem.causal, **options)
    append = appender(paged, *pages) if problem.append else None

    def call() -> torch.Tensor:
        if append:
            append()
        return wrapper.run(problem.q, (paged.k_cache, paged.v_cache), **scales)

    differences = ("new tokens quantised beforehand",) if append and scales else ()
    return Prepared(call, lambda out: out, differences, plan, lambda: WORKSPACE_BYTES)


def prepare_latent(problem: Problem, backend: str) -> Prepared:
    import flashinfer

    problem.allow("a latent pool")
    if problem.windowed or problem.k_cache.shape[2] > 1:
        raise NotImplementedError("its MLA has no window, and one KV head")
    paged, q_latent = problem.repaged(problem.page_size).absorbed()
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(problem.q.device), backend=backend)
    indptr, indices, _ = page_lists(paged)
    metadata = paged.cumulative(paged.q_lens).cpu(), indptr.cpu(), indices, paged.int32(paged.kv_lens).cpu()
    sizes = *q_latent.shape[1:], paged.q.shape[-1], paged.page_size
    plan = functools.partial(wrapper.plan, *metadata, *sizes, paged.causal, paged.scale, *[paged.q.dtype] * 2)
    call = functools.partial(wrapper.run, q_latent, paged.q, paged.v_cache[:, :, 0], paged.k_cache[:, :, 0])
    return Prepared(call, lambda out: out, no_append(problem), plan, lambda: WORKSPACE_BYTES)


def page_lists(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The table in CSR form: where each sequence's pages start, the pages, and the tokens in its last."""
    counts = [-(-length // problem.page_size) for length in problem.kv_lens]
    used = problem.int32(range(problem.page_table.shape[1])) < problem.int32(counts)[:, None]
    in_last_page = [(length - 1) % problem.page_size + 1 for length in problem.kv_lens]
    return problem.cumulative(counts), problem.page_table[used], problem.int32(in_last_page)


def appender(
    problem: Problem, indptr: torch.Tensor, indices: torch.Tensor, last_page_len: torch.Tensor
) -> Callable[[], None]:
    from flashinfer import append_paged_kv_cache

    return functools.partial(
        append_paged_kv_cache,
        *problem.take_out_new_tokens(),
        *problem.last_tokens(problem.q_lens),
        (problem.k_cache, problem.v_cache),
        kv_indices=indices,
        kv_indptr=indptr,
        kv_last_page_len=last_page_len,
    )


@functools.cache
def workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


FLASHINFER = (
    Peer("flashinfer", obstacle, functools.partial(prepare, backend="fa2"), "fa2 backend"),
    Peer("flashinfer", hopper_obstacle, functools.partial(prepare, backend="fa3"), "fa3 backend"),
    Peer("flashinfer", obstacle, functools.partial(prepare, backend="fa2", tensor_cores=False), "CUDA cores"),
)
