"""Ragged batches that are known sequence by sequence, to be laid out as a peer would and then judged."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

from parity._src import bridge, rule
from torch_ref import reference


def normal(seed, *shape, dtype=jnp.bfloat16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def jitted(function, **static):
    return jax.jit(functools.partial(function, **static))


def memory(function, *arguments, **options):
    return jax.jit(function, **options).lower(*arguments).compile().memory_analysis()


def assert_same(got, want):
    """NaN, which marks the slots that nothing may read or write, equals itself here."""
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.asarray(got, np.float32), np.asarray(want, np.float32), strict=True)


@dataclasses.dataclass
class Sequences:
    q: np.ndarray  # [total_q, q_heads, head_dim], padded rows included
    q_lens: tuple[int, ...]
    keys: list[np.ndarray]  # [kv_len, kv_heads, head_dim] each
    values: list[np.ndarray]

    @classmethod
    def random(cls, q_lens, kv_lens, *, padding=0, heads=(4, 2), head_dim=64, dtype=jnp.bfloat16):
        keys, values = (
            [
                normal([side, seq], length, heads[1], head_dim, dtype=dtype)
                for seq, length in enumerate(kv_lens)
            ]
            for side in (1, 2)
        )
        return cls(normal(3, sum(q_lens) + padding, heads[0], head_dim, dtype=dtype), q_lens, keys, values)

    @property
    def kv_lens(self):
        return np.array([len(keys) for keys in self.keys], np.int32)

    def newest(self):
        """The keys and values of the query tokens, with as many rows as q. Padded rows hold 7."""
        new = np.full((2, len(self.q), *self.keys[0].shape[1:]), 7, self.q.dtype)
        for start, count, k, v in zip(
            offsets(self.q_lens), self.q_lens, self.keys, self.values, strict=False
        ):
            if len(k):
                new[:, start : start + count] = k[len(k) - count :], v[len(v) - count :]
        return new[0], new[1]

    def pages(self, page_size):
        """Each sequence's page ids, shuffled. Page 0 and one more are left free."""
        counts = -(-self.kv_lens // page_size)
        ids = 1 + np.random.default_rng(4).permutation(counts.sum() + 1).astype(np.int32)
        return np.split(ids, np.cumsum(counts))[:-1]

    def table(self, page_size, fill=-1):
        pages = self.pages(page_size)
        width = max(map(len, pages)) + 1
        return np.stack([np.pad(ids, (0, width - len(ids)), constant_values=fill) for ids in pages])

    def pools(self, page_size, *, before_append=False):
        """K and V as [pages, page_size, kv_heads, head_dim], with NaN in every unused slot."""
        pages = self.pages(page_size)
        shape = 2, sum(map(len, pages)) + 2, page_size, *self.keys[0].shape[1:]
        pools = np.full(shape, np.nan, self.keys[0].dtype)
        for ids, count, k, v in zip(pages, self.q_lens, self.keys, self.values, strict=True):
            token = np.arange(len(k) - count * before_append)
            pools[:, ids[token // page_size], token % page_size] = k[token], v[token]
        return pools[0], pools[1]

    def assert_passes(self, out, lse=None, **options):
        """The pass rule, against the reference on a plain paged copy. `options` are the reference's."""
        latent = options.get("v_head_dim")
        assert (out.shape, out.dtype) == (self.q[..., :latent].shape, self.q.dtype)
        assert lse is None or (lse.shape, lse.dtype) == (self.q.shape[:2], np.float32)
        call = reference.Call(
            *map(_tensor, (self.q, *self.pools(8), self.table(8), self.kv_lens, offsets(self.q_lens))),
            **{name: _tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()},
        )
        call = dataclasses.replace(call, v_cache=None) if latent else call
        verdict = rule.expect_call(call).judge(*(_tensor(x) for x in (out, lse) if x is not None))
        assert verdict.passed, verdict


def _tensor(x) -> torch.Tensor:
    return bridge.to_torch(jax.device_put(x)).cpu()
