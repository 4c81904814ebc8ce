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

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return (self.k_cache,) if self.v_cache is None else (self.k_cache, self.v_cache)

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
    dtype: str = "bfloat16"
    causal: bool = True
    window_size: tuple[int, int] = (-1, -1)
    traced_window: bool = False  # Pass `window_size` as an array.
    attention_chunk: int | None = None
    key_range: row_masks.RangeKind | None = None
    tree_columns: int | None = None  # Each sequence's queries are a random tree, in a mask so wide.
    scale: float | None = None
    traced_scale: bool = False  # Pass `scale` as an array.
    softcap: float | None = None
    alibi: Literal["heads", "batch"] | None = None  # Slopes of [q_heads] or [batch, q_heads].
    sinks: bool = False
    kv_dtype: str | None = None  # The pool's, if not q's.
    kv_scales: Literal["scalar", "heads"] | None = None
    layers: int | None = None  # The length of the pool's layer axis, if it has one.
    layer: int = 0
    layout: str = "NHD"
    flat_table: bool = False  # Pass `page_starts`.
    q_offsets: tuple[int, ...] | None = None
    out_dtype: str | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    append: bool = False  # Write the query tokens' keys and values before attending.
    steps: int = 1  # Each step lengthens every sequence by its queries.
    padded_rows: int = 0  # Rows of q past cu_q_lens[-1].
    spare_pages: int = 0  # Pages of the pool that no sequence owns.
    spare_columns: int = 0  # Columns of the table that no sequence reaches.
    # Applied in turn to the Gaussian inputs, while the pools are NHD in q's dtype and the table has rows.
    edits: tuple[Callable[["Case", Inputs], Inputs], ...] = ()
    seed: int = 0
    scaled: str = ""  # How this differs from the workload that it stands for; empty at full size.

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
        rare = {"attention_chunk": None, "softcap": None, "layout": "NHD", "out_dtype": None}
        return options | {
            name: getattr(self, name) for name, off in rare.items() if getattr(self, name) != off
        }

    def inputs(self, device: str = "cpu") -> Inputs:
        """Inputs at the full `kv_lens`. Values are drawn on the device, so a GPU's differ from a CPU's."""
        generator = torch.Generator(device).manual_seed(self.seed)

        def normal(*shape: int, width: int | None = None) -> Tensor:
            values = torch.randn(*shape, width or self.head_dim, generator=generator, device=device)
            return values.to(getattr(torch, self.dtype))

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
        for edit in self.edits:
            inputs = edit(self, inputs)
        return self._as_stored(inputs)

    def each_step(self, device: str = "cpu") -> Iterator[Inputs]:
        """Every step's inputs in order. All share one pool and one table, and each has its own tokens."""
        last = self.inputs(device)
        generator = torch.Generator(device).manual_seed(self.seed + 1)
        growth = torch.tensor(self.query_counts, dtype=torch.int32, device=device)

        def redraw(tokens: Tensor) -> Tensor:
            return torch.empty_like(tokens).normal_(generator=generator)

        for steps_left in range(self.steps - 1, 0, -1):
            yield dataclasses.replace(
                last,
                q=redraw(last.q),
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
        rng, queries = random.Random(self.seed), (self.query_counts, self.padded_rows)
        if self.key_range:
            arrays["key_range"] = row_masks.key_range(self.key_range, self.first_positions, *queries, rng)
        if self.tree_columns:
            arrays["tree_mask"] = row_masks.tree_mask(self.tree_columns, *queries, rng)
        integers = {
            "window_size": self.window_size if self.traced_window else None,
            "layer": self.layer if self.layers else None,
            "page_starts": storage.flat_starts(self._flat_widths) if self.flat_table else None,
            "q_offsets": self.q_offsets,
        }
        return arrays | {
            name: torch.tensor(x, dtype=torch.int32) for name, x in integers.items() if x is not None
        }

    def _as_stored(self, inputs: Inputs) -> Inputs:
        dtype = getattr(torch, self.kv_dtype or self.dtype)
        scales = map(inputs.arrays.get, ("k_scale", "v_scale"))
        caches = storage.laid_out([*map(storage.quantised, inputs.caches, scales, [dtype] * 2)], self.layout)
        if self.layers:
            caches = [storage.among_layers(cache, self.layer, self.layers) for cache in caches]
        table = (
            storage.flattened(inputs.page_table, self._flat_widths) if self.flat_table else inputs.page_table
        )
        v_cache = caches[1] if len(caches) == 2 else None
        return dataclasses.replace(inputs, k_cache=caches[0], v_cache=v_cache, page_table=table)
