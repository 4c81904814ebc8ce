"""One paged attention call, and its keys and values rearranged as each peer needs them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Self

import numpy as np
import torch

from torch_ref.reference import Call

type Option = Literal[
    "softcap",
    "ALiBi",
    "sinks",
    "an FP8 pool",
    "a latent pool",
    "a V unlike K",
    "chunks",
    "key ranges",
    "a tree",
    "top-k",
    "a scale for each token",
    "FP8 queries",
    "packed K and V",
]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The caches hold every token already. With `append`, writing the queries' tokens is part of the work."""

    q: torch.Tensor  # [total_q, q_heads, head_dim]
    k_cache: torch.Tensor  # [pages, page_size, kv_heads, head_dim]
    v_cache: torch.Tensor
    page_table: torch.Tensor  # int32 [batch, max_pages]
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    scale: float | None = None
    causal: bool = True
    window_size: tuple[int, int] = (-1, -1)
    append: bool = False
    softcap: float | None = None
    alibi_slopes: torch.Tensor | None = None  # float32 [q_heads]
    sinks: torch.Tensor | None = None  # float32 [q_heads]
    k_scale: torch.Tensor | None = None  # A float32 scalar, given only if the pool is FP8.
    v_scale: torch.Tensor | None = None
    latent: bool = False  # `v_cache` holds the first channels of `k_cache`.
    attention_chunk: int | None = None
    key_range: torch.Tensor | None = None  # int32 [total_q, 2]
    tree_mask: torch.Tensor | None = None  # bool [total_q, n]
    topk_indices: torch.Tensor | None = None  # int32 [total_q, k]
    topk_block_size: int = 1
    q_scale: torch.Tensor | None = None  # A float32 scalar, given if and only if q is FP8.
    token_scales: tuple[torch.Tensor, ...] = ()  # Of each pool, float32 [pages, page_size, kv_heads, 1].
    packed: bool = False  # The call is given `gathered()`, and no pages.
    d_out: torch.Tensor | None = None  # With `packed`: the work is the backward pass from this gradient.

    def __post_init__(self) -> None:
        # The peers disagree about empty sequences and about queries that precede every key.
        for sequence, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            if not 1 <= q_len <= kv_len:
                raise ValueError(
                    f"sequence {sequence} has {q_len} queries and {kv_len} keys; "
                    "the peers need 1 <= q_len <= kv_len"
                )

    def allow(self, *supported: Option) -> None:
        """Refuses a problem with any other option, which the kernel would silently leave out."""
        present: dict[Option, object] = {
            "softcap": self.softcap or None,
            "ALiBi": self.alibi_slopes,
            "sinks": self.sinks,
            "an FP8 pool": self.k_scale,
            "a latent pool": self.latent or None,
            "a V unlike K": (self.out_shape != self.q.shape and not self.latent) or None,
            "chunks": self.attention_chunk,
            "key ranges": self.key_range,
            "a tree": self.tree_mask,
            "top-k": self.topk_indices,
            "a scale for each token": self.token_scales or None,
            "FP8 queries": self.q_scale,
            "packed K and V": self.packed or None,
        }
        if others := [name for name, value in present.items() if value is not None and name not in supported]:
            raise NotImplementedError(f"its adapter cannot ask for {' or '.join(others)}")

    @property
    def arrays(self) -> dict[str, torch.Tensor]:
        """The options that are arrays, by their keywords in `paged_attention`."""
        names = (
            "alibi_slopes",
            "sinks",
            "q_scale",
            "k_scale",
            "v_scale",
            "key_range",
            "tree_mask",
            "topk_indices",
        )
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:2], self.v_cache.shape[-1]

    @property
    def batch(self) -> int:
        return len(self.kv_lens)

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    @property
    def decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def windowed(self) -> bool:
        return self.window_size != (-1, -1)

    @property
    def ragged_q(self) -> bool:
        return len(set(self.q_lens)) > 1

    @property
    def ragged(self) -> bool:
        return self.ragged_q or len(set(self.kv_lens)) > 1

    def int32(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def cumulative(self, lengths: Sequence[int]) -> torch.Tensor:
        return self.int32([0, *itertools.accumulate(lengths)])

    def batched(self, tokens: torch.Tensor) -> torch.Tensor:
        """[batch * length, heads, dim] -> [batch, length, heads, dim]"""
        return tokens.unflatten(0, (self.batch, -1))

    def last_tokens(self, counts: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The sequence and the position of each sequence's last `counts` tokens, packed end to end."""
        spans = [np.arange(end - count, end) for count, end in zip(counts, self.kv_lens, strict=True)]
        return self.int32(np.repeat(np.arange(self.batch), counts)), self.int32(np.concatenate(spans))

    def last_slots(self, counts: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The page and the row of those tokens."""
        sequence, position = self.last_tokens(counts)
        return self.page_table[sequence, position // self.page_size], position % self.page_size

    def gathered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V without pages: [total_kv, kv_heads, head_dim]."""
        slots = self.last_slots(self.kv_lens)
        return self.k_cache[slots], self.v_cache[slots]

    def take_out_new_tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the queries' K and V and erases them here, so that only a call that appends is right."""
        slots = self.last_slots(self.q_lens)
        new = self.k_cache[slots], self.v_cache[slots]
        self.k_cache[slots], self.v_cache[slots] = map(torch.zeros_like, new)
        for scales in self.token_scales:
            scales[slots] = 0
        return new

    def real(self, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Stored K and V as the model computed them, in q's dtype, or in bfloat16 if that is FP8."""
        if self.k_scale is None or self.v_scale is None:
            return k, v
        dtype = self.q.dtype if self.q_scale is None else torch.bfloat16
        return (k.float() * self.k_scale).to(dtype), (v.float() * self.v_scale).to(dtype)

    def with_separate_append(self) -> tuple[Self, Callable[[], object]]:
        """The attention alone, and the one launch that must come first. Servers append in this way."""
        if not self.append:
            raise NotImplementedError("there is nothing to append")
        if self.k_cache.shape != self.v_cache.shape:
            raise NotImplementedError("one launch cannot append K and V of different widths")
        pool = torch.stack([self.k_cache, self.v_cache])
        attention = dataclasses.replace(self, k_cache=pool[0], v_cache=pool[1], append=False)
        page, row = self.last_slots(self.q_lens)
        slots, new = page.long() * self.page_size + row, torch.stack(attention.take_out_new_tokens())
        return attention, functools.partial(pool.flatten(1, 2).index_copy_, 1, slots, new)

    def absorbed(self) -> tuple[Self, torch.Tensor]:
        """A latent problem as the peers take it: q and K keep the channels that V lacks. Also q's others."""
        width, scale = self.v_cache.shape[-1], self.q.shape[-1] ** -0.5 if self.scale is None else self.scale
        k, v = self.k_cache[..., width:], self.k_cache[..., :width]
        rest = dataclasses.replace(
            self, q=self.q[..., width:].contiguous(), k_cache=k, v_cache=v, scale=scale
        )
        return rest, self.q[..., :width].contiguous()

    def dense_mask(self) -> torch.Tensor:
        """Each sequence's [q_len, kv_len] of what is seen, flat and end to end."""
        names = "causal", "window_size", "attention_chunk", "key_range", "tree_mask"
        arrays = self.q, self.k_cache, self.v_cache, self.page_table, self.int32(self.kv_lens)
        call = Call(*arrays, **{name: getattr(self, name) for name in names})
        count = functools.partial(torch.arange, device=self.q.device)
        sequences = zip(count(len(self.q)).split(list(self.q_lens)), self.kv_lens, strict=True)
        masks = (call.mask(rows, count(len(rows)), n - len(rows), count(n))[0] for rows, n in sequences)
        return torch.cat([mask.flatten() for mask in masks])

    def repaged(self, page_size: int) -> Self:
        """The same tokens in a new pool whose unused rows are zero."""
        pages = -(-np.array(self.kv_lens) // page_size)
        used = np.arange(pages.max()) < pages[:, None]
        table = np.zeros(used.shape, np.int32)
        table[used] = np.random.default_rng(0).permutation(pages.sum())  # Scattered, as a server's are.
        shape = (int(pages.sum()), page_size, *self.k_cache.shape[2:])
        new = dataclasses.replace(
            self,
            k_cache=self.k_cache.new_zeros(shape),
            v_cache=self.v_cache.new_zeros(*shape[:-1], self.v_cache.shape[-1]),
            page_table=self.int32(table),
        )
        slots = new.last_slots(self.kv_lens)
        new.k_cache[slots], new.v_cache[slots] = self.gathered()
        return new
