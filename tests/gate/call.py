"""A call of the library, by its shapes and options."""

import dataclasses
import functools

import jax

import jax_attn
from jax_attn._tools import CARDS, LAYOUTS, Candidate, PackedLatent
from tests.gate import devices

_STATIC = (
    "causal",
    "window_size",
    "attention_chunk",
    "softcap",
    "layout",
    "out_dtype",
    "num_splits",
    "batch_invariant",
    "return_lse",
    "topk_block_size",
)


@dataclasses.dataclass(frozen=True)
class Call:
    gpu: str = "H100"  # whose kernels
    runs_on: str | None = None  # if not that card
    total_q: int | None = 1000  # None is decode
    batch: int = 8
    q_heads: int = 20
    kv_heads: int = 4
    head_dim: int = 128
    v_head_dim: int | None = None  # V's, if not K's
    latent: bool = False
    pages: int = 1024
    page_size: int = 64
    max_pages: int = 64
    dtype: str = "bfloat16"
    causal: bool = True
    window_size: tuple[int, int] = (-1, -1)
    attention_chunk: int | None = None
    num_splits: int | None = None
    return_lse: bool = False
    append: bool = False  # first, to donated caches
    cache_dtype: str | None = None  # with a scale for each KV head, unless the pool has its own
    scale_groups: int | None = None  # of `Quantized` pools
    packed_latent: bool = False
    packed: bool = False  # `varlen_attention`, with a key for each query
    topk: int | None = None
    topk_block_size: int = 1
    softcap: float | None = None
    out_dtype: str | None = None
    layout: str = "NHD"
    batch_invariant: bool = False
    traced: tuple[str, ...] = ()  # options to give as arrays
    x64: bool = False
    layers: int = 1
    tuning: tuple[tuple[str, int], ...] = ()  # changes to the kernel's entry in the table

    def __str__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "") or "default"

    @property
    def card(self):
        return self.runs_on or self.gpu

    @property
    def is_prefill(self):
        return not self.topk and (self.batch_invariant or (self.total_q or 0) > 8 * self.batch)

    @property
    def arrays(self):
        """The options that are given as arrays."""
        scales = ("k_scale", "v_scale") * bool(self.cache_dtype and not self.scale_groups)
        return (*self.traced, *scales, *("topk_indices",) * bool(self.topk))

    def lower(self):
        array = functools.partial(
            jax.ShapeDtypeStruct,
            sharding=jax.NamedSharding(jax.sharding.Mesh(devices.described(self.card), "gpu"), jax.P()),
        )
        rows = self.total_q or self.batch
        sizes = {
            "pages": self.pages,
            "page_size": self.page_size,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
        }
        layers = (3,) if "layer" in self.traced else ()
        pool = array(
            (*layers, *(sizes.get(axis, 2) for axis in LAYOUTS[self.layout])), self.cache_dtype or self.dtype
        )

        def and_v(k, present):
            return k, array((*k.shape[:-1], self.v_head_dim or self.head_dim), k.dtype) if present else None

        def stored(values):
            if self.packed_latent:
                return PackedLatent(array((*values.shape[:-1], PackedLatent.BYTES), "uint8"))
            if self.scale_groups:
                return jax_attn.Quantized(values, array((*values.shape[:-1], self.scale_groups), "float32"))
            return values

        caches = jax.tree.map(stored, and_v(pool, self.layout != "NH2D" and not self.latent))
        q, new = (array((rows, heads, self.head_dim), self.dtype) for heads in (self.q_heads, self.kv_heads))
        table = (
            (self.batch * self.max_pages,) if "page_starts" in self.traced else (self.batch, self.max_pages)
        )
        metadata = (
            array(table, "int32"),
            array((self.batch,), "int32"),
            array((self.batch + 1,), "int32") if self.total_q else None,
        )
        options = {name: getattr(self, name) for name in _STATIC}
        options["v_head_dim"] = self.v_head_dim if self.latent else None
        types = {
            "scale": array((), "float32"),
            "window_size": array((2,), "int32"),
            "key_range": array((rows, 2), "int32"),
            "tree_mask": array((rows, 64), "bool"),
            "topk_indices": array((rows, self.kv_heads, self.topk or 0), "int32"),
            "q_scale": array((self.kv_heads,), "float32"),
            "k_scale": array((self.kv_heads,), "float32"),
            "v_scale": array((self.kv_heads,), "float32"),
            "alibi_slopes": array((self.batch, self.q_heads), "float32"),
            "sinks": array((self.q_heads,), "float32"),
            "layer": array((), "int32"),
            "page_starts": array((self.batch,), "int32"),
            "q_offsets": array((self.batch,), "int32"),
        }
        traced = {name: types[name] for name in self.arrays}

        implementation = jax_attn.Pallas(gpu=self.gpu)
        if self.tuning:
            table = CARDS[self.gpu].tuning(self.head_dim)
            prefill = {"H100": "prefill", "H200": "prefill", "B200": "tcgen05"}.get(self.gpu, "mma_prefill")
            kernel = prefill if self.is_prefill else "decode"
            entry = dataclasses.replace(getattr(table, kernel), **dict(self.tuning))
            implementation = Candidate(gpu=self.gpu, tuning=dataclasses.replace(table, **{kernel: entry}))

        def step(q, caches, new, metadata, traced):
            options.update(traced, implementation=implementation)
            if self.packed:
                del options["layout"]
                return jax_attn.varlen_attention(q, *new, metadata[-1], **options)
            if self.append:
                return jax_attn.append_and_attend(q, *caches, *new, *metadata, **options)
            for layer in range(self.layers):
                if layer and "layer" in traced:
                    options["layer"] = traced["layer"] + layer
                q = jax_attn.paged_attention(q, *caches, *metadata, **options)
            return q

        with jax.enable_x64(self.x64):
            jitted = jax.jit(step, donate_argnums=1 if self.append else ())
            return jitted.lower(q, caches, and_v(new, not self.latent), metadata, traced)
