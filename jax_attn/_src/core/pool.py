"""The pool view: the only code that knows the order of a cache's axes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.kv_format import FP8, Format, PackedLatent, Quantized, real
from jax_attn._src.core.transforms import vary_like

KV = "2"  # The axis of a layout that holds K and then V in one array.
LAYOUTS = {
    "NHD": ("pages", "page_size", "kv_heads", "head_dim"),
    "HND": ("pages", "kv_heads", "page_size", "head_dim"),
    "HPND": ("kv_heads", "pages", "page_size", "head_dim"),
    "NH2D": ("pages", "page_size", "kv_heads", KV, "head_dim"),
}
_MAPPED_SLOTS = 2**19  # 2 MiB of int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """The user's pools as they lie: arrays, or inside a kernel their refs."""

    arrays: tuple[Any, ...]  # K and V, or the one array that holds both. Each may have scales.
    layer: Any = None  # int32 [1], if the arrays have a leading axis of layers
    layout: str = dataclasses.field(default="NHD", metadata={"static": True})
    # In a latent pool, V is this many of K's first channels.
    latent: int | None = dataclasses.field(default=None, metadata={"static": True})

    def size(self, axis: str) -> int:
        axes = LAYOUTS[self.layout]
        return self.arrays[0].shape[axes.index(axis) - len(axes)]

    @property
    def num_pages(self) -> int:
        return self.size("pages")

    @property
    def page_size(self) -> int:
        return self.size("page_size")

    @property
    def kv_heads(self) -> int:
        return self.size("kv_heads")

    @property
    def head_dim(self) -> int:
        return self.size("head_dim")

    @property
    def v_head_dim(self) -> int:
        return self.latent or self.arrays[-1].shape[-1]

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    @property
    def formats(self) -> tuple[Format, Format]:
        return Format.of(self.arrays[0]), Format.of(self.arrays[-1])

    @property
    def is_scaled(self) -> bool:
        return self.formats[0].groups is not None

    @property
    def is_empty(self) -> bool:
        return 0 in self.arrays[0].shape

    def holds(self, page: Array) -> Array:
        return (page >= 0) & (page < self.num_pages)

    def lacks_layer(self) -> Array:
        if self.layer is None:
            return jnp.bool_(False)
        return (self.layer[0] < 0) | (self.layer[0] >= self.arrays[0].shape[0])

    def pools(self) -> tuple["Pool", "Pool"]:
        """The keys and the values. A layer outside the cache is replaced by the nearest."""
        layer = () if self.layer is None else (jnp.clip(self.layer[0], 0, self.arrays[0].shape[0] - 1),)
        return Pool(self, 0, layer, slice(0, self.head_dim)), Pool(self, 1, layer, slice(0, self.v_head_dim))

    def read(self, pages: Array, slots: Array, *, each_head: bool = False) -> tuple[Array, Array]:
        """The real values of K's and V's `Pool.read`. A latent pool is read once."""
        keys, values = self.pools()
        k = real(keys.read(pages, slots, each_head=each_head))
        return k, real(values.read(pages, slots, each_head=each_head)) if self.latent is None else k[
            ..., : self.latent
        ]

    def write(self, pages: Array, slots: Array, new: tuple[Any, ...]) -> "Cache":
        """Scatters K's and V's [..., kv_heads, head_dim]. A token with a page outside the pool is dropped."""
        cache = self
        for half, tokens in enumerate(new):
            pool, arrays = cache.pools()[half], list(cache.arrays)
            arrays[half % len(arrays)] = pool.written(pages, slots, tokens)
            cache = dataclasses.replace(cache, arrays=tuple(arrays))
        return cache


@dataclasses.dataclass(frozen=True)
class Pool:
    """The keys or the values of one layer."""

    cache: Cache
    half: int
    layer: tuple[Array, ...]
    columns: slice  # of a head, in a kernel

    @property
    def stored(self) -> Any:
        return self.cache.arrays[self.half % len(self.cache.arrays)]

    @property
    def format(self) -> Format:
        return Format.of(self.stored)

    @property
    def array(self) -> Any:
        """That which holds the values."""
        return jax.tree.leaves(self.stored)[0]

    @property
    def scales(self) -> "Pool":
        """For a kernel: the same vectors, with `byte_offset` at the first of their float32 scales."""
        if isinstance(self.stored, Quantized):
            return dataclasses.replace(self._of(self.stored.scales), columns=slice(0, self.format.groups))
        return dataclasses.replace(self, columns=slice(PackedLatent.SCALED, PackedLatent.ROTARY_OFFSET))

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    def read(self, pages: Array, slots: Array, *, each_head: bool = False) -> Any:
        """Gathers [..., kv_heads, head_dim], as stored. A page outside the pool reads the nearest one.

        With `each_head`, the last axis of `pages` and `slots` is the KV head.
        """

        def gather(array: Array, pages: Array = pages) -> Array:
            if array.dtype in FP8:  # On a CPU, XLA would widen the whole pool ahead of the caller's loop.
                array, pages = lax.optimization_barrier((array, pages))
            index = self._each_head(pages, slots) if each_head else self._all_heads(pages, slots)
            return array.at[index].get(mode="clip", wrap_negative_indices=False)

        return jax.tree.map(gather, self.stored)

    def written(self, pages: Array, slots: Array, tokens: Any) -> Any:
        """The pool with [count, kv_heads, head_dim] tokens put in, except those with a page outside it."""

        def put(array: Array, new: Array) -> Array:
            part = self._of(array)
            if array.dtype in FP8:  # On a CPU, XLA's updates widen the whole pool.
                return lax.platform_dependent(pages, slots, new, cpu=part._selected, default=part._scattered)
            return part._scattered(pages, slots, new)

        return jax.tree.map(put, self.stored, tokens)

    def rows(self, page: Array, slots: Any, head: Array) -> Any:
        """The ref of [slots, columns] within one page."""
        return self.array.at[*self._index(page, slots, head), self.columns]

    @property
    def vector_stride(self) -> int:
        """The bytes between consecutive `vector_index`es."""
        return self.array.shape[-1] * self.array.dtype.itemsize * (2 if self._interleaved else 1)

    @property
    def byte_offset(self) -> int:
        """Of this pool's first column within that stride."""
        first = self.columns.start + (self.half * self.array.shape[-1] if self._interleaved else 0)
        return first * self.array.dtype.itemsize

    def vector_index(self, page: Array, slot: Array, head: Array) -> Array:
        """Counts the heads' vectors in the order of memory. It is the same for K and for V."""
        indices = self._index(page, slot, head)[: -1 if self._interleaved else None]
        index = indices[0]
        for size, along in zip(self.array.shape[1:], indices[1:], strict=False):
            index = index * size + along
        return index

    @property
    def _interleaved(self) -> bool:
        return KV in LAYOUTS[self.cache.layout]

    def _of(self, array: Any) -> "Pool":
        cache = dataclasses.replace(self.cache, arrays=(array,) * len(self.cache.arrays))
        return dataclasses.replace(self, cache=cache)

    def _scattered(self, pages: Array, slots: Array, tokens: Array) -> Array:
        places = self.array.at[self._all_heads(pages, slots)]
        return places.set(tokens, mode="drop", wrap_negative_indices=False)

    def _selected(self, pages: Array, slots: Array, tokens: Array) -> Array:
        """As a selection of bytes, which XLA makes in place and which leaves a NaN's bits alone.

        A map says which token each slot takes. It covers a window of pages, so that its size is fixed.
        """
        size, end, axes = self.cache.page_size, self.cache.num_pages, LAYOUTS[self.cache.layout]
        shape, window = self.array.shape, max(_MAPPED_SLOTS // size, 1)

        def along(axis: int) -> Array:
            """At the pool's full shape. XLA would store a smaller array that is broadcast."""
            return lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)

        def look_up(table: Array, index: Array) -> Array:
            return table.ravel().at[index].get(mode="clip", wrap_negative_indices=False)

        def put(state: tuple[Array, Array]) -> tuple[Array, Array]:
            first, array = state
            places = jnp.full((window, size), -1, jnp.int32).at[pages - first, slots]
            rows = places.set(lax.iota(jnp.int32, len(pages)), mode="drop", wrap_negative_indices=False)
            page, slot, head, column = (along(axes.index(axis) - len(axes)) for axis in LAYOUTS["NHD"])
            row = look_up(rows, (page - first) * size + slot)
            chosen = (row >= 0) & (page >= first) & (page - first < window)
            for axis, index in enumerate(self._index(None, None, None), -len(shape)):
                if index is not None:
                    chosen &= along(axis) == index
            new = look_up(tokens.view(jnp.uint8), (row * tokens.shape[1] + head) * shape[-1] + column)
            return next_from(first + window), jnp.where(chosen, new, array.view(jnp.uint8)).view(array.dtype)

        def next_from(page: Array | int) -> Array:
            return jnp.min(pages, where=pages >= page, initial=end)

        start = next_from(0), vary_like(self.array, (pages, tokens))
        return lax.while_loop(lambda state: state[0] < end, put, start)[1]

    def _all_heads(self, pages: Array, slots: Array) -> tuple[Any, ...]:
        if self.cache.layout == "NHD":
            return *self.layer, pages, slots
        return self._each_head(pages[..., None], slots[..., None])

    def _each_head(self, pages: Array, slots: Array) -> tuple[Any, ...]:
        """With a slice among the indexed axes, XLA would transpose the pool."""
        shape = *[1] * (pages.ndim - 1), self.cache.kv_heads
        return self._index(pages, slots, lax.broadcasted_iota(jnp.int32, shape, pages.ndim - 1))

    def _index(self, page: Any, slot: Any, head: Any) -> tuple[Any, ...]:
        by_axis = {"pages": page, "page_size": slot, "kv_heads": head, KV: self.half}
        return *self.layer, *(by_axis[axis] for axis in LAYOUTS[self.cache.layout][:-1])
