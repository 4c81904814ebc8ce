"""The public functions under `shard_map`, with each device on its own heads."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

import jax_attn

# Where the heads are, counted from the last axis.
_POOL_HEADS = {"NHD": -2, "HND": -3, "HPND": -4, "NH2D": -3}
_TOKENS = ("q", "k_new", "v_new")
_POOLS = ("k_cache", "v_cache")
_BY_HEAD = ("alibi_slopes", "sinks", "k_scale", "v_scale")
_BY_KV_HEAD = (*_POOLS, "k_new", "v_new")
_STATIC = (
    "causal",
    "attention_chunk",
    "softcap",
    "v_head_dim",
    "num_splits",
    "batch_invariant",
    "share_prefixes",
    "return_lse",
)


def shard_heads(function: Callable[..., Any], mesh: Mesh, axis: str) -> Callable[..., Any]:
    """Wraps `paged_attention`, `append_kv` or `append_and_attend` for heads that are sharded over `axis`.

    The result takes the same arguments, whole, and is meant to be called under `jit`. Each device attends
    with its own heads, and nothing passes between devices. Whatever has no heads is replicated, and so is a
    pool with one KV head, such as a latent pool.
    """
    if function not in (jax_attn.paged_attention, jax_attn.append_kv, jax_attn.append_and_attend):
        raise TypeError(
            f"function is {function!r}; it must be paged_attention, append_kv or append_and_attend"
        )
    if axis not in mesh.axis_names:
        raise ValueError(f"axis is {axis!r}; the mesh has {', '.join(map(repr, mesh.axis_names))}")

    @functools.wraps(function)
    def sharded(*args: Any, **keywords: Any) -> Any:
        given = inspect.signature(function).bind(*args, **keywords).arguments
        given |= given.pop("options", {})
        given |= {
            name: jnp.asarray(given[name]) for name in _BY_HEAD if isinstance(given.get(name), list | tuple)
        }
        # Metadata on the host stays there, where it is checked.
        arrays = {name: x for name, x in given.items() if _on_device(name, x) or _has_heads(name, x)}
        if isinstance(sides := arrays.get("window_size"), list | tuple):
            arrays["window_size"] = jnp.asarray([-1 if side is None else side for side in sides])

        def call(arrays: dict[str, Any]) -> Any:
            return function(**given | arrays)

        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        results = jax.eval_shape(
            call, whole
        )  # A wrong argument is named with the sizes that the caller gave.
        specs = {name: _spec(name, x, given.get("layout", "NHD"), mesh, axis) for name, x in arrays.items()}
        placed = {name: _placed(x, mesh, specs[name]) for name, x in arrays.items()}
        out_specs = _out_specs(results, specs, axis)
        return jax.shard_map(call, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(placed)

    return sharded


def _on_device(name: str, x: Any) -> bool:
    if name == "window_size":  # It is static unless it is traced.
        return any(isinstance(side, jax.core.Tracer) for side in jax.tree.leaves(x))
    return isinstance(x, jax.Array) and name not in _STATIC


def _has_heads(name: str, x: Any) -> bool:
    if not isinstance(x, jax.Array | np.ndarray):
        return False
    return name in (*_TOKENS, *_POOLS) or (name in _BY_HEAD and x.size != 1)


def _spec(name: str, x: Any, layout: str, mesh: Mesh, axis: str) -> PartitionSpec:
    if not _has_heads(name, x):
        return jax.P()
    place = _POOL_HEADS[layout] if name in _POOLS else -2 if name in _TOKENS else -1
    if name in _BY_KV_HEAD and x.shape[place] == 1:
        return jax.P()
    if x.shape[place] % mesh.shape[axis]:
        raise ValueError(
            f"{name} has {x.shape[place]} heads; that must be a multiple of the "
            f"{mesh.shape[axis]} devices along {axis!r}"
        )
    return jax.P(*[None] * (x.ndim + place), axis)


def _placed(x: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Along an explicit axis, `shard_map` takes only arrays that are sharded as it expects."""
    explicit = [
        name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind is AxisType.Explicit
    ]
    if not explicit:
        return x
    return jax.reshard(
        x, jax.NamedSharding(mesh, jax.P(*(name if name in explicit else None for name in spec)))
    )


def _out_specs(results: Any, specs: dict[str, PartitionSpec], axis: str) -> Any:
    """Rows of heads come first, and then the pools if there was an append."""
    rows = jax.P(None, axis)
    if not isinstance(results, tuple):
        return rows
    pools = tuple(specs.get(name) for name in _POOLS) if "k_new" in specs else ()
    return (rows,) * (len(results) - len(pools)) + pools
