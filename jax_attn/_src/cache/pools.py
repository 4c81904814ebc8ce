"""The keys and values of all layers, as one pytree."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jax_attn
from jax_attn._src.cache import copies as copying
from jax_attn._src.cache import journal
from jax_attn._src.cache.counts import count
from jax_attn._src.cache.groups import LayerGroups, checked, members
from jax_attn._src.cache.steps import Step
from jax_attn._src.sharding import shard_heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKVCache:
    """The keys and values of all layers. Donate it to `jit` and carry it whole, and it is updated in place.

    It is a pytree of `k` and `v`, each [layers, pages, page_size, kv_heads, head_dim]. With `groups`,
    `layers` is the size of one group. In a latent pool, `v` is None. In 8 bits they are `Quantized`,
    unless the scales are fixed.
    """

    k: Any
    v: Any
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})
    axis: str | None = dataclasses.field(default=None, metadata={"static": True})
    groups: LayerGroups | None = dataclasses.field(default=None, metadata={"static": True})
    v_head_dim: int | None = dataclasses.field(default=None, metadata={"static": True})  # of a latent pool

    @classmethod
    def create(
        cls,
        *,
        num_layers: int,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        latent: bool = False,
        num_pages: int | None = None,
        memory_bytes: int | None = None,
        page_size: int = 64,
        dtype: DTypeLike = jnp.bfloat16,
        scale_groups: int = 1,
        fixed_scales: bool = False,
        mesh: Mesh | None = None,
        axis: str | None = None,
        groups: LayerGroups | None = None,
    ) -> Self:
        """Makes `num_pages` pages, or as many as fit in `memory_bytes` on each device.

        V has `v_head_dim` channels, by default as many as K. If `latent`, they are K's first, and
        `attend` takes None for `v_new`.

        With a `dtype` of int8 or FP8, each token has `scale_groups` scales for each head, so nothing clips.
        They count towards `memory_bytes`. With `fixed_scales`, an FP8 pool has none: give `attend` the
        `k_scale` and `v_scale` that keep the tokens within the dtype's range.

        With a `mesh`, the KV heads are sharded over its `axis`; a single one is replicated.
        With `groups`, a page holds the layers of one group, and the allocator takes the same `groups`.
        """
        sizes = {"num_layers": num_layers, "page_size": page_size, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in sizes.items():
            count(name, size)
        if (num_pages is None) == (memory_bytes is None):
            raise TypeError("give one of num_pages and memory_bytes")
        if groups := checked(groups):
            if len(groups.windows) != num_layers:
                raise ValueError(f"groups has {len(groups.windows)} windows, and num_layers is {num_layers}")
            num_layers = max(map(len, members(groups)))
        v_width = head_dim if v_head_dim is None else count("v_head_dim", v_head_dim)
        if latent and (v_head_dim is None or v_width > head_dim):
            raise ValueError(f"v_head_dim is {v_head_dim}; a latent pool needs one of at most {head_dim}")
        widths, shards = (head_dim,) if latent else (head_dim, v_width), _shards(kv_heads, mesh, axis)
        scales = _scales_a_head(jnp.dtype(dtype), widths, scale_groups, fixed_scales)
        if num_pages is None:
            head_bytes = sum(width * jnp.dtype(dtype).itemsize + 4 * scales for width in widths)
            page_bytes = num_layers * page_size * kv_heads // shards * head_bytes
            if not (num_pages := count("memory_bytes", memory_bytes) // page_bytes):
                raise ValueError(f"memory_bytes is {memory_bytes:,}, and one page takes {page_bytes:,}")
        shape = num_layers, count("num_pages", num_pages), page_size, kv_heads
        sharding = mesh and jax.NamedSharding(mesh, jax.P(None, None, None, axis if kv_heads > 1 else None))

        def pool(width: int) -> Any:
            values = jnp.zeros((*shape, width), dtype, device=sharding)
            if not scales:
                return values
            return jax_attn.Quantized(values, jnp.zeros((*shape, scales), jnp.float32, device=sharding))

        k, *v = map(pool, widths)
        return cls(k, None if latent else v[0], mesh, axis, groups, v_width if latent else None)

    @property
    def num_pages(self) -> int:
        """The pages in the pool."""
        return self.k.shape[1]

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.k.shape[2]

    def attend(
        self,
        q: Array,
        k_new: Array | None,
        v_new: Array | None,
        step: Step,
        layer: int | Array,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`append_and_attend` on one layer, with its options: `(out, cache)`, or `(out, lse, cache)`.

        With None for `k_new` and `v_new`, it attends to what the layer holds already: for a layer that shares
        another's KV, or to score cached tokens. The step's tree and the layer's window in `groups` are the
        defaults of `tree_mask` and `window_size`. That window is traced if `layer` is.
        """
        page_table = step.page_table
        if self.groups:
            page_table, layer, window = _within_its_group(self.groups, page_table, layer)
            options = {"window_size": (window, -1)} | options
        if step.tree_mask is not None:
            options = {"tree_mask": step.tree_mask} | options
        new = () if k_new is None and v_new is None else (k_new, v_new)
        function: Any = jax_attn.append_and_attend if new else jax_attn.paged_attention
        if self.mesh and self.axis:
            function = shard_heads(function, self.mesh, self.axis)
        options = {"v_head_dim": self.v_head_dim} | options
        metadata = page_table, step.kv_lens, step.cu_q_lens
        results = function(q, self.k, self.v, *new, *metadata, layer=layer, layout="NHD", **options)
        if not new:
            return (*results, self) if isinstance(results, tuple) else (results, self)
        *results, k, v = results
        return *results, dataclasses.replace(self, k=k, v=v)

    def copy(self, copies: Iterable[tuple[int, int]]) -> Self:
        """Makes the allocator's `pending_copies`, in place and outside `jit`: use only the cache returned."""
        given = list(copies)
        if not all(isinstance(copy, journal.Copy) for copy in given):
            raise TypeError("copies must be the allocator's own; `copy_pages` and `copy_slots` take any pair")
        return self._copied(given, None)

    def copy_pages(self, copies: copying.Copies) -> Self:
        """`copy` for (source, target) pages, one after another, such as `PageAllocator.grow` returns.

        Under `jit`, pass an int [n, 2] array whose unused rows are -1, and their number may vary without
        recompiling. A page outside the pool is a ValueError on the host; on the device, its row is skipped.
        """
        return self._copied(copies, "page")

    def copy_slots(self, copies: copying.Copies) -> Self:
        """`copy_pages` for single tokens, all at once, such as `PageAllocator.accept` returns.

        A slot is `page * page_size` plus the token's place in its page.
        """
        return self._copied(copies, "slot")

    def _copied(self, copies: copying.Copies, unit: journal.Unit | None) -> Self:
        """`unit` is that of all the copies, or None if each is the allocator's and knows its own."""
        pool, entries = (self.k.shape, self.k.dtype), []
        runs: list[tuple[Any, Any]] = [(unit, copies)]
        if not isinstance(copies, Array | np.ndarray):
            given: list[Any] = [x.entry if isinstance(x, journal.Copy) else x for x in copies]
            given = [x for x in given if not isinstance(x, journal.Entry) or x.needed]
            entries = [x for x in given if isinstance(x, journal.Entry)]
            for entry in (entry for entry in entries if unit not in (None, entry.unit)):
                raise ValueError(f"copy_{unit}s was given {entry}; `copy` takes both kinds")
            journal.check(entries, pool)
            by_unit = itertools.groupby(given, lambda x: unit or x.unit)
            runs = [(own, journal.pairs(list(run))) for own, run in by_unit]
        limits = {"page": self.num_pages, "slot": self.num_pages * self.page_size}
        cache = self
        for own, pairs in [(own, copying.as_array(run, own, limits[own])) for own, run in runs]:
            if len(pairs):
                cache = (copying.pages if own == "page" else copying.slots)(cache, pairs)
        journal.record(entries, pool)
        return cache


def _within_its_group(groups: LayerGroups, tables: Any, layer: Any) -> tuple[Any, Any, Any]:
    """A layer's page table, its place among the pool's layers, and its window."""
    if np.ndim(tables) != 3 or len(tables) != len(groups):
        raise ValueError(
            f"the step's page_table is {np.shape(tables)}, and the cache has {len(groups)} group(s) of "
            "layers; give the allocator the cache's groups"
        )
    windows = [-1 if window is None else window for window in groups.windows]
    places = np.zeros((len(windows), 3), np.int32)
    for group, layers in enumerate(members(groups)):
        places[layers] = [(group, place, windows[own]) for place, own in enumerate(layers)]
    if not isinstance(layer, Array):
        if not isinstance(layer, numbers.Integral) or not 0 <= int(layer) < len(windows):
            raise ValueError(f"layer is {layer!r}; it must be an int from 0 to {len(windows) - 1}")
        group, place, window = places[int(layer)].tolist()
        return tables[group], place, window
    row = jnp.asarray(places).at[layer.reshape(())].get(mode="clip")
    its_place = jnp.where((layer >= 0) & (layer < len(windows)), row[1], -1)  # The output is then NaN.
    return jnp.asarray(tables)[row[0]], its_place, row[2] if len(set(windows)) > 1 else windows[0]


def _scales_a_head(dtype: np.dtype, widths: tuple[int, ...], groups: int, fixed: bool) -> int:
    if fixed and dtype == jnp.int8:
        raise ValueError("fixed_scales is True and dtype is int8; only an FP8 pool can do without its own")
    scaled = dtype.itemsize == 1 and not fixed
    if count("scale_groups", groups) > 1 and not scaled:
        reason = "fixed_scales is True" if fixed else f"dtype is {dtype}"
        raise ValueError(f"scale_groups is {groups} and {reason}, so the pool has no scales")
    for width in (width for width in widths if width % groups):
        raise ValueError(f"scale_groups is {groups}; it must divide a head's {width} channels")
    return groups if scaled else 0


def _shards(kv_heads: int, mesh: Mesh | None, axis: str | None) -> int:
    if mesh is None and axis is None:
        return 1
    if mesh is None or axis not in mesh.axis_names:
        raise ValueError(f"axis is {axis!r} and mesh is {mesh}; give a mesh and one of its axes, or neither")
    if kv_heads == 1:
        return 1
    if kv_heads % mesh.shape[axis]:
        raise ValueError(
            f"kv_heads is {kv_heads}; it must be 1 or a multiple of the {mesh.shape[axis]} devices"
        )
    return mesh.shape[axis]
