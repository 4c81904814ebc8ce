"""Puts this library in the place of a serving stack's own attention."""

import copy
import functools
import importlib
import importlib.metadata
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._src.compat.arguments import Implementation
from jax_attn._src.compat.ragged import (
    HIDES,
    ragged_paged_attention,
    sglang_jax_ragged_paged_attention,
    tpu_inference_ragged_paged_attention,
)

# What to put in the place of `module:attribute`, given what is there.
type Patches = dict[str, Callable[[Any], Any]]


def patch(
    stack: Literal["sglang-jax", "levanter", "tunix"], *, implementation: Implementation = None
) -> None:
    """Makes an installed stack use this library for paged attention. Call it before you make the engine.

    In sglang-jax it replaces the kernel of the default `fa` backend, in the scheduler's process too, and
    makes a CPU take that backend. The MLA, sparse and linear attention backends stay, as do the other TPU
    kernels, such as those for MoE and for building EAGLE's trees. In Levanter it replaces
    `ragged_paged_attention` and the append, and leaves attention in training alone. In tunix it replaces
    the paged attention of `tunix.experimental.generate`'s sampler, on every device.

    Warns if the stack's version is not one that this library was tested with.

    Raises:
        ImportError: If the stack is not installed, or a function that would be replaced is missing or has
            another signature. Nothing is then changed.
    """
    if stack not in _STACKS:
        raise ValueError(f"stack is {stack!r}; it must be {' or '.join(map(repr, _STACKS))}")
    package, tested, patches = _STACKS[stack]
    version = importlib.metadata.version(package)
    unknown = f"jax_attn was tested with {package} {tested}, and does not know the installed {version}"
    found = []
    for place, replace in patches(implementation).items():
        module, _, path = place.partition(":")
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, importlib.import_module(module))
            replacement = replace(own := getattr(owner, name))
            _check_signature(own, replacement)
            found.append((owner, name, replacement))
        except (ImportError, AttributeError) as error:
            cause = f"cannot replace {place}: {error}"
            raise ImportError(cause if version == tested else f"{unknown}; {cause}") from error
    if version != tested:
        warnings.warn(f"{unknown}; compare its tokens with and without this call", stacklevel=2)
    for owner, name, replacement in found:
        setattr(owner, name, replacement)


def _check_signature(own: Any, replacement: Any) -> None:
    """Every call of the stack's function must mean the same to the replacement."""
    try:
        theirs = _parameters(inspect.signature(own))
    except (TypeError, ValueError) as error:
        raise ImportError(f"its signature cannot be read: {error}") from error
    ours = _parameters(inspect.signature(replacement, follow_wrapped=False))
    # The replacement may have keywords that the stack lacks.
    expected = [each for each in ours if each.kind != each.KEYWORD_ONLY or each in theirs]
    if inspect.Signature(theirs) != inspect.Signature(expected):
        extra, missing = (
            ", ".join(str(each) for each in some if each not in others) or "nothing"
            for some, others in ((theirs, ours), (expected, theirs))
        )
        difference = "the order of its parameters" if extra == missing else f"{extra} in place of {missing}"
        raise ImportError(f"its signature has changed: {difference}")


def _parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    """Without annotations. Every `mask_value` that hides a key means the same as None."""

    def plain(each: inspect.Parameter) -> inspect.Parameter:
        hides = each.name == "mask_value" and isinstance(each.default, float) and each.default <= HIDES
        return each.replace(annotation=each.empty, default=None if hides else each.default)

    return [plain(each) for each in signature.parameters.values() if each.name != "implementation"]


def _sglang_jax(implementation: Implementation) -> Patches:
    attend = functools.partial(sglang_jax_ragged_paged_attention, implementation=implementation)
    return {
        "sgl_jax.srt.layers.attention.flashattention_backend:ragged_paged_attention_v3": lambda _: attend,
        "sgl_jax.srt.model_executor.model_runner:ModelRunner._get_attention_backend": _on_a_cpu_too,
        "sgl_jax.srt.entrypoints.engine:run_scheduler_process": lambda _: functools.partial(
            _run_scheduler, implementation
        ),
    }


def _on_a_cpu_too(choose_backend: Any) -> Any:
    """On a CPU, sglang-jax passes over the backend that calls the kernel."""
    choose_backend = inspect.unwrap(choose_backend)

    @functools.wraps(choose_backend)
    def choose(self: Any) -> Any:
        given = self.server_args
        if given.device != "cpu" or (self.use_mla_backend and given.attention_backend == "fa"):
            return choose_backend(self)
        self.server_args = copy.copy(given)
        self.server_args.device = "gpu"
        try:
            return choose_backend(self)
        finally:
            self.server_args = given

    return choose


def _run_scheduler(
    implementation: Implementation, server_args: Any, port_args: Any, dp_rank: Any, pipe_writer: Any
) -> None:
    """The model runs in a spawned process, which inherits no patch."""
    patch("sglang-jax", implementation=implementation)
    scheduler = importlib.import_module("sgl_jax.srt.managers.scheduler")
    scheduler.run_scheduler_process(server_args, port_args, dp_rank, pipe_writer)


def _levanter(implementation: Implementation) -> Patches:
    attend = functools.partial(_levanter_attend, implementation=implementation)
    return {
        "levanter.layers.attention:ragged_paged_attention": lambda _: attend,
        "levanter.layers.kv_cache:kv_update_unified_prefix": lambda _: _levanter_append,
    }


def _levanter_attend(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Array,
    sm_scale: float = 1.0,
    soft_cap: float | None = None,
    *,
    implementation: Implementation,
) -> Any:
    """All but `num_seqs` are Haliax's named arrays."""

    def attend(pool: Array, tokens: tuple[Array], metadata: tuple[Array, ...]) -> Array:
        (q,) = tokens
        dtype = q.dtype if pool.dtype.itemsize == 1 else pool.dtype
        flat = q.reshape(len(q), -1, q.shape[-1]).astype(dtype)
        *lists, scale = metadata
        out = ragged_paged_attention(
            flat, pool, *lists, sm_scale=scale, soft_cap=soft_cap, implementation=implementation
        )
        return out.reshape(q.shape).astype(q.dtype)

    q = q.rearrange(("position", "kv_head", "q_heads_per_group", "head_size"))
    lists = kv_lens.array, page_indices.array, cu_q_lens.array, jnp.maximum(num_seqs, 0)
    out = _by_kv_head(attend, out_axis=1)(kv_pages.array, (q.array,), (*lists, jnp.float32(sm_scale)))
    return type(q)(out, q.axes)


def _levanter_append(
    kv_pages: Array, t_pages: Array, t_slots: Array, new_k: Array, new_v: Array, K: Array
) -> Array:
    """Levanter's own loops over the tokens, and a GPU would wait for the host once for each."""

    def append(pool: Array, tokens: tuple[Array, Array], metadata: tuple[Array, Array]) -> Array:
        pairs = pool.reshape(*pool.shape[:2], -1, 2, pool.shape[-1])
        return jax_attn.append_kv(pairs, None, *tokens, *metadata, layout="NH2D")[0].reshape(pool.shape)

    # Each token is the last of a sequence of one page.
    lengths = jnp.where(jnp.arange(len(new_k)) < K, t_slots + 1, 0)
    return _by_kv_head(append, out_axis=2)(kv_pages, (new_k, new_v), (t_pages[:, None], lengths))


def _by_kv_head(function: Callable[..., Array], out_axis: int) -> Callable[..., Array]:
    """`function(pool, tokens, metadata)` on each device of Levanter's mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return function
    partitioning = importlib.import_module("haliax.partitioning")
    pool = partitioning.pspec_for_axis(("page", "slot", "kv_head", "head_size"))
    page, slot, heads, channel = pool
    if page or slot or channel:
        raise ValueError(f"the axis mapping shards the pool as {pool}, and it would be gathered; map kv_head")
    specs = pool, jax.P(None, heads), jax.P()
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P(*[None] * out_axis, heads))


def _tunix(implementation: Implementation) -> Patches:
    attend = functools.partial(_tunix_attend, implementation=implementation)
    return {"tunix.models.paged_attention:_paged_attention": lambda _: attend}


def _tunix_attend(
    queries: Array,
    keys: Array,
    values: Array,
    kv_cache: Array,
    kv_lens: Array,
    page_indices: Array,
    cu_q_lens: Array,
    distribution: Array,
    *,
    decode_only: bool,
    max_q_len: int | None,
    backend: str | None,
    use_causal_mask: bool,
    update_kv_cache: bool,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    out_dtype: Any,
    mask_value: float | None,
    q_scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
    implementation: Implementation,
) -> tuple[Array, Array]:
    """tunix calls it inside its own `shard_map`. As on tunix's GPU path, `max_q_len` has no effect."""
    for name, scale in {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}.items():
        if scale is not None:
            raise NotImplementedError(f"{name} is {scale}; like tunix's GPU kernel, this takes no scales")
    # Only these rows can be live, and without the rest the shapes choose the decode kernel.
    rows = min(len(kv_lens), len(queries)) if decode_only else len(queries)
    out, kv_cache = tpu_inference_ragged_paged_attention(
        queries[:rows].astype(queries.dtype if kv_cache.dtype.itemsize == 1 else kv_cache.dtype),
        keys[:rows],
        values[:rows],
        kv_cache,
        kv_lens,
        jnp.maximum(page_indices, 0),  # as tunix does
        cu_q_lens,
        distribution,
        use_causal_mask=use_causal_mask,
        update_kv_cache=update_kv_cache,
        sm_scale=sm_scale,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
        out_dtype=out_dtype or queries.dtype,
        mask_value=mask_value,
        implementation=implementation,
    )
    return jnp.pad(out, ((0, len(queries) - rows), (0, 0), (0, 0))), kv_cache


# The package, the version that tests/stacks runs, and what is replaced.
_STACKS = {
    "sglang-jax": ("sglang-jax", "0.1.0rc0", _sglang_jax),
    "levanter": ("marin-levanter", "0.2.227.dev40316220070", _levanter),
    "tunix": ("google-tunix", "0.1.8", _tunix),
}
