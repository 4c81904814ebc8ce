"""A step's inputs as each JAX serving stack lays them out. docs/stacks.md names the sources."""

import dataclasses
from typing import Any

import numpy as np

from tests.jax_attn.compat.sequences import Sequences, offsets

JUNK = -2_000_000


@dataclasses.dataclass
class Step:
    tokens: tuple[np.ndarray, ...]  # q, k, v
    pools: tuple[np.ndarray, ...]
    metadata: tuple[Any, ...]
    pools_after: tuple[np.ndarray, ...]


def _step(batch: Sequences, page_size, lay_out, metadata, **fields):
    before, after = (lay_out(*batch.pools(page_size, before_append=flag)) for flag in (True, False))
    step = Step((batch.q, *batch.newest()), before, metadata, after)
    return dataclasses.replace(step, **fields)


def _interleaved(k, v):
    kv = np.empty((*k.shape[:2], 2 * k.shape[2], k.shape[3]), k.dtype)
    kv[:, :, 0::2], kv[:, :, 1::2] = k, v
    return kv


def _packed(kv):
    """Fills the heads up to 32 bits and the last axis up to a multiple of 128 with zeros."""
    packing = 4 // kv.dtype.itemsize
    padded = np.pad(kv, ((0, 0), (0, 0), (0, -kv.shape[2] % packing), (0, -kv.shape[3] % 128)))
    padded[np.isnan(kv).all((2, 3))] = np.nan
    return padded.reshape(*kv.shape[:2], -1, packing, padded.shape[3])


def _with_spare_slots(values):
    return np.pad(values, (0, 2), constant_values=JUNK)


def _distribution(batch):
    return np.array([0, 0, len(batch.q_lens)], np.int32)


def sglang_jax(batch, page_size):
    pages = batch.pages(page_size)
    lists = batch.kv_lens, np.concatenate(pages), offsets(batch.q_lens), offsets(map(len, pages)) * page_size
    metadata = *map(_with_spare_slots, lists), _distribution(batch), None
    return _step(batch, page_size, lambda k, v: (_packed(_interleaved(k, v)),), metadata)


def tpu_inference(batch, page_size):
    def lay_out(k, v):
        return (_packed(np.concatenate([k, v], axis=-1) if k.shape[-1] == 64 else _interleaved(k, v)),)

    table = np.pad(batch.table(page_size), ((0, 2), (0, 0)), constant_values=JUNK).ravel()
    kv_lens, cu_q_lens = map(_with_spare_slots, (batch.kv_lens, offsets(batch.q_lens)))
    return _step(batch, page_size, lay_out, (kv_lens, table, cu_q_lens, _distribution(batch)))


def axlearn(batch, page_size):
    def lay_out(k, v):
        return k.transpose(2, 0, 1, 3), v.transpose(2, 0, 1, 3)

    page_indices = batch.table(page_size, fill=0)
    metadata = page_indices, np.maximum(batch.kv_lens - 1, 0)[:, None], page_indices[:, 0] != 0
    tokens = tuple(x[:, None] for x in (batch.q, *batch.newest()))
    return _step(batch, page_size, lay_out, metadata, tokens=tokens)
