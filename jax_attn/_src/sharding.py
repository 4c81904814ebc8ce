"""The public functions under `shard_map`, with each device on its own heads."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

import jax_attn
from jax_attn._src.compat.arguments import int32

# Where the heads are, counted from the last axis.
_POOL_HEADS = {"NHD": -2, "HND": -3, "HPND": -4, "NH2D": -3}
_POOL_PAGES = {"NHD": -4, "HND": -4, "HPND": -3, "NH2D": -5}
_FUNCTIONS = ("paged_attention", "varlen_attention", "append_kv", "append_and_attend")
_TOKENS = ("q", "k", "v", "k_new", "v_new")
_POOLS = ("k_cache", "v_cache")
_SCALES = ("q_scale", "k_scale", "v_scale")
_BY_HEAD = ("alibi_slopes", "sinks", *_SCALES)
_BY_KV_HEAD = (*_POOLS, "k", "v", "k_new", "v_new", "topk_indices", *_SCALES)
_METADATA = (
    "page_table",
    "kv_lens",
    "cu_q_lens",
    "cu_kv_lens",
    "page_starts",
    "q_offsets",
    "key_range",
    "tree_mask",
    "topk_indices",
)
_STATIC = (
    "causal",
    "attention_chunk",
    "topk_block_size",
    "softcap",
    "v_head_dim",
    "num_splits",
    "batch_invariant",
    "share_prefixes",
    "return_lse",
)


def shard_heads(
    function: Callable[..., Any], mesh: Mesh, axis: str, *, data_axis: str | None = None
) -> Callable[..., Any]:
    """Wraps `paged_attention`, `varlen_attention`, `append_kv` or `append_and_attend` for sharded heads.

    The heads lie along `axis`. The result takes the same arguments, whole, for every layout and option. Call
    it under `jit`, on an automatic or an explicit mesh; across processes, pass global arrays as to any jitted
    function. A `Quantized` pool's scales are sharded like its values.

    Each device attends with its own heads, and nothing passes between devices.
    Whatever has no heads is replicated, and so is a pool with fewer KV heads than devices. A pool may instead
    repeat its heads until each device has one; the new tokens, the scales and `topk_indices` are then
    repeated to match. `varlen_attention` repeats its own K and V in that way.

    With `data_axis`, the rows, the pages and the metadata are those of independent batches, end to end, one
    for each index along that axis. Each numbers its own pages, and its own rows, from 0. Metadata
    then counts as on the device: if it is invalid, the result is NaN.

    A pool that is sharded in any other way would be gathered, so the call raises an error. Explicit axes are
    always checked. Under `jit` with automatic axes the error comes from the compiler, and only if the mesh
    has an axis that you did not name.
    """
    if function not in [getattr(jax_attn, name) for name in _FUNCTIONS]:
        raise TypeError(f"function is {function!r}; it must be {' or '.join(_FUNCTIONS)}")
    if axis not in mesh.axis_names:
        raise ValueError(f"axis is {axis!r}; the mesh has {', '.join(map(repr, mesh.axis_names))}")
    if data_axis is not None and (data_axis == axis or data_axis not in mesh.axis_names):
        raise ValueError(f"data_axis is {data_axis!r}; it must be an axis of the mesh other than {axis!r}")

    @functools.wraps(function)
    def sharded(*args: Any, **keywords: Any) -> Any:
        given = inspect.signature(function).bind(*args, **keywords).arguments
        if given.get("topk_indices") is not None:
            given["topk_indices"] = int32("topk_indices", given["topk_indices"])
        as_given = {name: given.get(name) for name in _SCALES}
        if data_axis is None:
            as_given["topk_indices"] = given.get("topk_indices")
        given |= {
            name: jnp.asarray(given[name]) for name in _BY_HEAD if isinstance(given.get(name), list | tuple)
        }
        if data_axis is not None:
            given |= {name: _as_array(name, given[name]) for name in _METADATA if given.get(name) is not None}
        # Other metadata on the host stays there, where it is checked.
        arrays = {name: x for name, x in given.items() if _on_device(name, x) or _has_heads(name, x)}
        if isinstance(sides := arrays.get("window_size"), list | tuple):
            arrays["window_size"] = jnp.asarray([-1 if side is None else side for side in sides])
        plan = _Plan(mesh, axis, data_axis, given.get("layout", "NHD"))
        unrepeated, kv_heads = plan.unrepeated(arrays), plan.kv_heads(arrays)

        def call(arrays: dict[str, Any]) -> Any:
            return function(**given | arrays)

        # A wrong argument is named with the heads that the caller gave.
        repeated = unrepeated if kv_heads else {}
        shapes = {
            name: jax.tree.map(functools.partial(plan.one_batch, name, repeat_at=repeated.get(name)), x)
            for name, x in arrays.items()
        }
        # So is a bad scale or a bad page that is selected, which must not be traced for that.
        known = {
            name: as_given[name]
            for name in as_given.keys() & shapes.keys() - repeated.keys()
            if name in _SCALES or isinstance(as_given[name], np.ndarray)
        }
        results = jax.eval_shape(lambda arrays: call(arrays | known), shapes)
        specs = {name: plan.spec(name, x) for name, x in arrays.items()}
        for name in specs.keys() & _POOLS:
            for part in jax.tree.leaves(arrays[name]):
                plan.refuse_gathering(name, part, specs[name])
        placed = {name: _placed(x, mesh, specs[name]) for name, x in arrays.items()}

        def on_a_device(own: dict[str, Any]) -> Any:
            if 1 < kv_heads < plan.devices and "q" in own:
                return _on_a_whole_pool(call, plan, kv_heads, own)
            heads = {
                name: jax.lax.dynamic_slice_in_dim(own[name], plan.own_head(own[name].shape[at]), 1, at)
                for name, at in unrepeated.items()
            }
            return call(own | heads)

        out_specs = _out_specs(results, specs, jax.P(data_axis, axis))
        return jax.shard_map(on_a_device, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(placed)

    return sharded


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Which axis of each argument lies along which axis of the mesh."""

    mesh: Mesh
    axis: str
    data_axis: str | None
    layout: str

    def __post_init__(self) -> None:
        if self.layout not in _POOL_HEADS:
            raise ValueError(f"layout is {self.layout!r}; it must be one of {', '.join(_POOL_HEADS)}")

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    def heads_at(self, name: str, x: Any) -> int | None:
        place = _POOL_HEADS[self.layout] if name in _POOLS else -1 if name in _BY_HEAD else -2
        return place if _has_heads(name, x) and x.ndim >= -place else None

    def data_at(self, name: str, x: Any) -> int | None:
        if self.data_axis is None:
            return None
        if name in _POOLS:
            return _POOL_PAGES[self.layout] if x.ndim >= -_POOL_PAGES[self.layout] else None
        by_row = name in (*_TOKENS, *_METADATA) or (name == "alibi_slopes" and x.ndim == 2)
        return 0 if by_row and x.ndim else None

    def kv_heads(self, arrays: dict[str, Any]) -> int:
        """The pool's, or 0 if it is no pool."""
        place = self.heads_at("k_cache", arrays.get("k_cache"))
        return 0 if place is None else arrays["k_cache"].shape[place]

    def unrepeated(self, arrays: dict[str, Any]) -> dict[str, int]:
        """Where the heads are in those arguments from which each device takes one of too few."""
        if "k" not in arrays and self.kv_heads(arrays) != self.devices:
            return {}
        return {
            name: place
            for name, x in arrays.items()
            if name in _BY_KV_HEAD and name not in _POOLS and (place := self.heads_at(name, x)) is not None
            if 0 < x.shape[place] < self.devices and self.devices % x.shape[place] == 0
        }

    def own_head(self, heads: int) -> jax.Array:
        """Of fewer heads than devices, the one that this device serves."""
        return jax.lax.axis_index(self.axis) // (self.devices // heads)

    def one_batch(self, name: str, x: Any, repeat_at: int | None) -> jax.ShapeDtypeStruct:
        shape = list(x.shape)
        if repeat_at is not None:
            shape[repeat_at] = self.devices
        if (place := self.data_at(name, x)) is not None:
            shape[place], rest = divmod(shape[place], batches := self.mesh.shape[self.data_axis])
            if rest:
                raise ValueError(
                    f"{name} has shape {x.shape}; it must hold {batches} parts of one size, "
                    f"one for each batch along {self.data_axis!r}"
                )
        return jax.ShapeDtypeStruct(shape, x.dtype)

    def spec(self, name: str, x: Any) -> PartitionSpec:
        axes: list[str | None] = [None] * x.ndim
        if (place := self.data_at(name, x)) is not None:
            axes[place] = self.data_axis
        if (place := self.heads_at(name, x)) is not None:
            heads = x.shape[place]
            if heads % self.devices == 0:
                axes[place] = self.axis
            elif name not in _BY_KV_HEAD or self.devices % heads:
                raise ValueError(
                    f"{name} has {heads} heads; that must be a multiple of the {self.devices} devices "
                    f"along {self.axis!r}" + ", or divide them" * (name in _BY_KV_HEAD)
                )
        return jax.P(*axes)

    def refuse_gathering(self, name: str, pool: Any, spec: PartitionSpec) -> None:
        shape = pool.shape
        needed = jax.NamedSharding(self.mesh, spec).shard_shape(shape)

        def check(held: jax.sharding.Sharding) -> None:
            if isinstance(held, jax.NamedSharding):
                gathered = any(
                    held.mesh.shape[along] > 1 and along != wanted
                    for entry, wanted in zip(held.spec, spec, strict=False)
                    for along in jax.tree.leaves(entry)
                )
            else:
                gathered = any(np.less(held.shard_shape(shape), needed))
            if gathered:
                raise ValueError(
                    f"{name} is sharded as {getattr(held, 'spec', held)}, and would be gathered on every "
                    f"call. Shard it as {spec}, or give the axis of its pages as data_axis"
                )

        if isinstance(pool, jax.core.Tracer):
            check(jax.typeof(pool).sharding)
            # Only the compiler knows what lies along an automatic axis. Asking it leaves a callback in the
            # program, so a mesh that has no axis to spare is not asked about.
            spare = set(self.mesh.auto_axes) - {self.axis, self.data_axis}
            if any(self.mesh.shape[along] > 1 for along in spare):
                jax.debug.inspect_array_sharding(pool, callback=check)
        elif isinstance(pool, jax.Array):
            check(pool.sharding)


def _as_array(name: str, x: Any) -> jax.Array:
    return jnp.asarray(x if name == "tree_mask" else int32(name, x))


def _on_device(name: str, x: Any) -> bool:
    if name == "window_size":  # It is static unless it is traced.
        return any(isinstance(side, jax.core.Tracer) for side in jax.tree.leaves(x))
    return isinstance(x, jax.Array) and name not in _STATIC


def _has_heads(name: str, x: Any) -> bool:
    if isinstance(x, jax_attn.Quantized):
        return name in _POOLS and _has_heads(name, x.values) and _has_heads(name, x.scales)
    if not isinstance(x, jax.Array | np.ndarray):
        return False
    if name == "topk_indices":
        return x.ndim == 3
    return name in (*_TOKENS, *_POOLS) or (name in _BY_HEAD and x.size != 1)


def _on_a_whole_pool(call: Callable[..., Any], plan: _Plan, kv_heads: int, arrays: dict[str, Any]) -> Any:
    """Taking a head out of the pool would copy it, so the queries attend to each and one is kept."""
    tiled = {
        name: jnp.concatenate([x] * kv_heads, -2 if name == "q" else -1)
        for name, x in arrays.items()
        if name in ("q", "alibi_slopes", "sinks")
    }
    results, heads = call(arrays | tiled), arrays["q"].shape[1]
    first = plan.own_head(kv_heads) * heads

    def own(rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(rows, first, heads, axis=1)

    if not isinstance(results, tuple):
        return own(results)
    rows = len(results) - 2 * ("k_new" in arrays)
    return *map(own, results[:rows]), *results[rows:]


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


def _out_specs(results: Any, specs: dict[str, PartitionSpec], rows: PartitionSpec) -> Any:
    """Rows of heads come first, and then the pools if there was an append."""
    if not isinstance(results, tuple):
        return rows
    pools = tuple(specs.get(name) for name in _POOLS) if "k_new" in specs else ()
    return (rows,) * (len(results) - len(pools)) + pools
