"""A case describes an attention call in a few numbers, and yields seeded inputs for it."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from parity._src.calls import Arguments
from parity._src.cases import row_masks, storage
from torch_ref.backward import Cotangents
from torch_ref.reference import Call
from torch_ref.scaled import Pool, Quantized

APPEND_OPTIONS = ("k_scale", "v_scale", "layer", "layout", "v_head_dim", "page_starts")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arrays of one step. With `k_new` and `v_new`, the caches are as they are before the append."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor | None
    page_table: Tensor
    kv_lens: Tensor
    cu_q_lens: Tensor | None
    k_new: Tensor | None
    v_new: Tensor | None
    # The options that are arrays, by their keywords. A case's other options are static.
    arrays: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    scales: tuple[Tensor, ...] = ()  # If the pools are `Quantized`, one for each of `caches`.

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return (self.k_cache,) if self.v_cache is None else (self.k_cache, self.v_cache)

    @property
    def pools(self) -> tuple[Pool, Pool | None]:
        """`k_cache` and `v_cache` as torch_ref takes them. `bridge.pool_to_jax` gives jax_attn's."""
        k, *v = map(Quantized, self.caches, self.scales) if self.scales else self.caches
        return k, v[0] if v else None

    @property
    def metadata(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.page_table, self.kv_lens, self.cu_q_lens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    kv_lens: tuple[int, ...]  # At the last step.
    q_lens: tuple[int, ...] | None = None  # None is decode: one query a sequence and no cu_q_lens.
    q_heads: int = 20
    kv_heads: int = 4
    head_dim: int = 128
    v_head_dim: int | None = None  # V's, if not K's.
    latent: bool = False  # V is K's first `v_head_dim` channels, and has no pool.
    page_size: int = 64
    dtype: str = "bfloat16"  # q's. With FP8, `kv_scales` gives a `q_scale` too, and new tokens are bfloat16.
    causal: bool = True
    window_size: tuple[int, int] = (-1, -1)
    traced_window: bool = False  # Pass `window_size` as an array.
    attention_chunk: int | None = None
    key_range: row_masks.RangeKind | None = None
    tree_columns: int | None = None  # Each sequence's queries are a random tree, in a mask so wide.
    topk: int | None = None  # Each query lists so many blocks: unsorted, with -1, repeats and some too far.
    topk_block_size: int = 1
    topk_heads: bool = False  # Each KV head has its own list.
    scale: float | None = None
    traced_scale: bool = False  # Pass `scale` as an array.
    softcap: float | None = None
    alibi: Literal["heads", "batch"] | None = None  # Slopes of [q_heads] or [batch, q_heads].
    sinks: bool = False
    kv_dtype: str | None = None  # The pool's, if not q's.
    kv_scales: Literal["scalar", "heads"] | None = None
    scale_groups: int | None = None  # `Quantized` pools of `kv_dtype`, with so many scales a token and head.
    packed_latent: bool = False  # DeepSeek's 656 bytes a token. It needs a latent pool of 576 and 512.
    layers: int | None = None  # The length of the pool's layer axis, if it has one.
    layer: int = 0
    layout: str = "NHD"
    flat_table: bool = False  # Pass `page_starts`.
    packed: bool = False  # Call `varlen_attention`. `spare_pages` counts rows of NaN after K and V.
    q_offsets: tuple[int, ...] | None = None
    out_dtype: str | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    append: bool = False  # Write the query tokens' keys and values before attending.
    gradients: bool | Literal["out"] = False  # Judge them too: from the output and the LSE, or from "out".
    steps: int = 1  # Each step lengthens every sequence by its queries.
    padded_rows: int = 0  # Rows of q past cu_q_lens[-1].
    spare_pages: int = 0  # Pages of the pool that no sequence owns.
    spare_columns: int = 0  # Columns of the table that no sequence reaches.
    # Applied in turn to the Gaussian inputs, while the pools are NHD in q's dtype and the table has rows.
    edits: tuple[Callable[["Case", Inputs], Inputs], ...] = ()
    seed: int = 0
    scaled: str = ""  # How this differs from the workload that it stands for; empty at full size.

    def __post_init__(self) -> None:
        paged = self.append, self.steps > 1, self.layers, self.layout != "NHD", self.flat_table
        if self.packed and any(paged):
            raise ValueError(f"{self.name} is packed, so it has no append, steps, layers, layout or table")
        if self.packed_latent and (self.latent, self.head_dim, self.v_head_dim) != (True, 576, 512):
            raise ValueError(
                f"{self.name} has packed_latent, which needs latent, head_dim 576, v_head_dim 512"
            )
        if self.scale_groups and not self.kv_dtype:
            raise ValueError(f"{self.name} has scale_groups, which needs a kv_dtype of int8 or FP8")
        if self.kv_dtype == "int8" and not self.scale_groups:
            raise ValueError(f"{self.name} has an int8 pool, which needs scale_groups")

    @property
    def real_dtype(self) -> str:
        """That of the new tokens, and of the output by default."""
        return "bfloat16" if self.dtype.startswith("float8") else self.dtype

    @property
    def query_counts(self) -> tuple[int, ...]:
        return (1,) * len(self.kv_lens) if self.q_lens is None else self.q_lens

    @property
    def first_positions(self) -> tuple[int, ...]:
        return self.q_offsets or tuple(kv - q for kv, q in zip(self.kv_lens, self.query_counts, strict=True))

    @property
    def page_counts(self) -> tuple[int, ...]:
        return tuple(-(-length // self.page_size) for length in self.kv_lens)

    @property
    def options(self) -> Arguments:
        """The static keywords that jax_attn and torch_ref share. The rare ones are left out when off."""
        options: Arguments = {"causal": self.causal}
        if not self.traced_window:
            options["window_size"] = self.window_size
        if self.latent:
            options["v_head_dim"] = self.v_head_dim
        if not self.traced_scale:
            options["scale"] = self.scale
        rare = dict.fromkeys(("attention_chunk", "softcap", "out_dtype")) | {
            "layout": "NHD",
            "topk_block_size": 1,
        }
        return options | {
            name: getattr(self, name) for name, off in rare.items() if getattr(self, name) != off
        }

    def inputs(self, device: str = "cpu") -> Inputs:
        """Inputs at the full `kv_lens`. Values are drawn on the device, so a GPU's differ from a CPU's."""
        generator = torch.Generator(device).manual_seed(self.seed)

        def normal(*shape: int, width: int | None = None) -> Tensor:
            values = torch.randn(*shape, width or self.head_dim, generator=generator, device=device)
            return values.to(getattr(torch, self.real_dtype))

        def integers(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        pages = max(1, sum(self.page_counts) + self.spare_pages)
        width = max(1, max(self.page_counts) + self.spare_columns)
        free = iter(torch.randperm(pages, generator=generator, device=device).tolist())
        table = [[*itertools.islice(free, count), *[0] * (width - count)] for count in self.page_counts]
        rows = sum(self.query_counts) + self.padded_rows
        inputs = Inputs(
            q=normal(rows, self.q_heads),
            k_cache=normal(pages, self.page_size, self.kv_heads),
            v_cache=None
            if self.latent
            else normal(pages, self.page_size, self.kv_heads, width=self.v_head_dim),
            page_table=integers(table),
            kv_lens=integers(self.kv_lens),
            cu_q_lens=None if self.q_lens is None else integers([0, *itertools.accumulate(self.q_lens)]),
            k_new=normal(rows, self.kv_heads) if self.append else None,
            v_new=normal(rows, self.kv_heads, width=self.v_head_dim)
            if self.append and not self.latent
            else None,
            arrays={name: array.to(device) for name, array in self._option_arrays().items()},
        )
        if self.scale_groups or self.packed_latent:
            inputs = self._of_many_magnitudes(inputs, generator)
        for edit in self.edits:
            inputs = edit(self, inputs)
        return self._as_stored(_end_to_end(self, inputs) if self.packed else inputs)

    def cotangents(self, inputs: Inputs | Call, step: int = 0) -> Cotangents:
        """The LSE's is as large as the products of the output's with V, so that neither hides the other."""
        device, width = inputs.q.device, self.v_head_dim or self.head_dim
        generator = torch.Generator(device).manual_seed(self.seed + 3 + step)
        values = torch.randn(*inputs.q.shape[:2], width + 1, generator=generator, device=device)
        d_out = values[..., 1:].to(getattr(torch, self.out_dtype or self.real_dtype))
        return Cotangents(d_out, None if self.gradients == "out" else values[..., 0] * width**0.5)

    def each_step(self, device: str = "cpu") -> Iterator[Inputs]:
        """Every step's inputs in order. All share one pool and one table, and each has its own tokens."""
        last = self.inputs(device)
        generator = torch.Generator(device).manual_seed(self.seed + 1)
        growth = torch.tensor(self.query_counts, dtype=torch.int32, device=device)

        def redraw(tokens: Tensor) -> Tensor:
            real = torch.empty_like(tokens, dtype=getattr(torch, self.real_dtype))
            return real.normal_(generator=generator)

        for steps_left in range(self.steps - 1, 0, -1):
            yield dataclasses.replace(
                last,
                q=self._stored_q(redraw(last.q), last.arrays),
                kv_lens=last.kv_lens - steps_left * growth,
                k_new=None if last.k_new is None else redraw(last.k_new),
                v_new=None if last.v_new is None else redraw(last.v_new),
            )
        yield last

    @property
    def _flat_widths(self) -> list[int]:
        return [count + self.spare_columns for count in self.page_counts]

    def _option_arrays(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(self.seed + 2)

        def uniform(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(shape, generator=generator)

        arrays = {}
        if self.traced_scale:
            arrays["scale"] = torch.tensor(self.head_dim**-0.5 if self.scale is None else self.scale)
        if self.alibi:
            batch = (len(self.kv_lens),) if self.alibi == "batch" else ()
            arrays["alibi_slopes"] = 2 ** uniform(-8, -1, *batch, self.q_heads)
        if self.sinks:
            arrays["sinks"] = uniform(-1, 7, self.q_heads)
        for name in ("k_scale", "v_scale")[: 1 if self.latent else 2] if self.kv_scales else ():
            arrays[name] = uniform(0.015, 0.06, *((self.kv_heads,) if self.kv_scales == "heads" else ()))
        if self.kv_scales and self.dtype != self.real_dtype:
            arrays["q_scale"] = uniform(0.015, 0.06, *arrays["k_scale"].shape)
        rng, queries = random.Random(self.seed), (self.query_counts, self.padded_rows)
        if self.key_range:
            arrays["key_range"] = row_masks.key_range(self.key_range, self.first_positions, *queries, rng)
        if self.tree_columns:
            arrays["tree_mask"] = row_masks.tree_mask(self.tree_columns, *queries, rng)
        if self.topk:
            shape = (self.kv_heads, self.topk) if self.topk_heads else (self.topk,)
            arrays["topk_indices"] = row_masks.topk_indices(
                shape, self.topk_block_size, self.kv_lens, self.first_positions, *queries, generator
            )
        integers = {
            "window_size": self.window_size if self.traced_window else None,
            "layer": self.layer if self.layers else None,
            "page_starts": storage.flat_starts(self._flat_widths) if self.flat_table else None,
            "q_offsets": self.q_offsets,
        }
        return arrays | {
            name: torch.tensor(x, dtype=torch.int32) for name, x in integers.items() if x is not None
        }

    def _of_many_magnitudes(self, inputs: Inputs, generator: torch.Generator) -> Inputs:
        """Another token's, head's or group's scale is then far off. K stays small, so many keys count."""
        groups = self.scale_groups or 9  # A packed token's four, and its rotary channels, in units of 64.
        changed: Arguments = {
            name: storage.of_many_magnitudes(x, groups, *((-3, 1) if name[0] == "k" else (-5, 5)), generator)
            for name in ("k_cache", "v_cache", "k_new", "v_new")
            if (x := getattr(inputs, name)) is not None
        }
        return dataclasses.replace(inputs, **changed)

    def _stored_q(self, q: Tensor, arrays: dict[str, Tensor]) -> Tensor:
        scale = arrays.get("q_scale")
        by_head = None if scale is None else scale.repeat_interleave(self.q_heads // scale.numel())
        return storage.quantised(q, by_head, getattr(torch, self.dtype))

    def _as_stored(self, inputs: Inputs) -> Inputs:
        def arranged(pools: Sequence[Tensor]) -> list[Tensor]:
            arrays = storage.laid_out(list(pools), self.layout)
            return (
                [storage.among_layers(x, self.layer, self.layers) for x in arrays] if self.layers else arrays
            )

        dtype, scales = getattr(torch, self.kv_dtype or self.dtype), []
        fixed = map(inputs.arrays.get, ("k_scale", "v_scale"))
        own_scales = self.packed_latent or self.scale_groups
        caches = [*map(storage.quantised, inputs.caches, fixed, [torch.float32 if own_scales else dtype] * 2)]
        if self.packed_latent:
            caches = [storage.packed_latent(caches[0])]
        elif self.scale_groups:
            pools = [storage.with_scales(cache, dtype, self.scale_groups) for cache in caches]
            caches, scales = [x.values for x in pools], arranged([x.scales for x in pools])
        k_cache, *v_cache = arranged(caches)
        table = inputs.page_table
        return dataclasses.replace(
            inputs,
            q=self._stored_q(inputs.q, inputs.arrays),
            k_cache=k_cache,
            v_cache=v_cache[0] if v_cache else None,
            scales=tuple(scales),
            page_table=storage.flattened(table, self._flat_widths) if self.flat_table else table,
        )


def _end_to_end(case: Case, inputs: Inputs) -> Inputs:
    """Each token is a page, and they lie in order: `k_cache[:, 0]` is `varlen_attention`'s k."""
    k_cache, *v_cache = (
        storage.end_to_end(cache, inputs.page_table, case.kv_lens, case.spare_pages)
        for cache in inputs.caches
    )
    table = torch.arange(len(k_cache), dtype=torch.int32, device=k_cache.device)
    starts = inputs.kv_lens.cumsum(0).int() - inputs.kv_lens
    return dataclasses.replace(
        inputs,
        k_cache=k_cache,
        v_cache=v_cache[0] if v_cache else None,
        page_table=table,
        arrays=inputs.arrays | {"page_starts": starts},
    )
