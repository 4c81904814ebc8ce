"""A flash kernel's forward and backward in torch, rounding where tensor cores do, with faults to plant."""

import math

import torch

from torch_ref import backward, pool, reference
from torch_ref.backward import Gradients

TILE = 64


def rounded(x, dtype):
    return x.to(dtype).float()


def products_in_14_bits(q, k):
    """Each step adds 32 exact products to the sum, with all of them cut to 14 bits of the largest."""
    terms = q[:, :, :, None] * k[:, None, None]
    total = torch.zeros_like(terms[..., :1])
    for step in terms.split(32, -1):
        both = torch.cat([total, step], -1)
        unit = 2 ** (both.abs().amax(-1, keepdim=True).clamp(min=2**-40).log2().floor() - 13)
        total = ((both / unit).trunc() * unit).sum(-1, keepdim=True)
    return total[..., 0]


class Tile:
    """One block of the reference. Arrays are [kv_heads, queries, group, ...]."""

    def __init__(self, call, block, fault):
        self.block, self.fault, self.dtype, fp8 = block, fault, call.dtype, call.q.dtype in pool.FP8
        self.q = self.grouped(block.q)
        self.k, self.v = (x.nan_to_num(0, 0, 0) for x in (block.k, block.v))
        if call.k_cache_scales is not None:
            narrow = torch.float8_e4m3fn if fault == "K and V in FP8" else self.dtype
            self.k, self.v = rounded(self.k, narrow), rounded(self.v, narrow)
        exact = torch.einsum("hqgd,hkd->hqgk", self.q, self.k)
        scores = block.scale * (products_in_14_bits(self.q, self.k) if fp8 else exact)
        self.slope = 1 - torch.tanh(scores / block.softcap) ** 2 if block.softcap else 1
        scores = block.capped(scores)
        if block.slopes is not None:
            scores = scores - self.grouped(block.slopes[None, :, None]) * block.ahead.abs()[:, None]
        self.scores = scores + block.times[:, :, None].log()
        if fault == "a tile dropped forward":
            self.scores[..., TILE : 2 * TILE] = -math.inf

        top = self.scores.amax(-1, keepdim=True).clamp(min=-1e30)
        weights = (self.scores - top).exp()
        self.sinks = None if block.sinks is None else self.grouped(block.sinks[None, :, None])
        total = weights.sum(-1, keepdim=True)
        if self.sinks is not None:
            total = torch.where(total > 0, total + (self.sinks - top).exp(), 0)
        gain = 1 if fault == "no gain" else 256
        low = rounded(gain * weights, torch.float8_e4m3fn) / gain if fp8 else rounded(weights, self.dtype)
        self.out = rounded(low @ self.v[:, None] / total.clamp(min=1e-30), call.out_dtype or self.dtype)
        self.lse = top + total.log()

    def grouped(self, x):
        return reference.by_kv_head(x, len(self.block.k))

    def backward(self, cotangents):
        def planted(name, wrong, right):
            return wrong if self.fault == name else right

        d_out, d_lse = (self.grouped(x.float()) for x in cotangents.of(self.block.rows))
        p = (self.scores - self.lse.clamp(min=-1e30)).exp()
        if self.fault == "a tile dropped":
            p[:, -8:, :, TILE : 2 * TILE] = 0
        row_sum = planted("no row sum", 0, (d_out * self.out).sum(-1, keepdim=True))
        row_sum = row_sum - planted("no LSE term", 0, 1) * d_lse[..., None]
        d_out = rounded(d_out, self.dtype)
        ds = p * (d_out @ self.v[:, None].mT - row_sum) * planted("no softcap derivative", 1, self.slope)
        ds = rounded(ds, planted("ds in FP8", torch.float8_e5m2, self.dtype))
        scale, heads = (
            planted("no scale", 1, self.block.scale),
            planted("one head", slice(-1, None), slice(None)),
        )
        dq = scale * reference.by_query(ds @ self.k[:, None])
        dk = scale * torch.einsum("hqgk,hqgd->hkd", ds[:, :, heads], self.q[:, :, heads])
        dv = torch.einsum("hqgk,hqgd->hkd", rounded(p, self.dtype)[:, :, heads], d_out[:, :, heads])
        dsinks = None
        if self.sinks is not None:
            weight = torch.where(self.lse.isfinite(), (self.sinks - self.lse).exp(), 0)
            dsinks = planted("sinks negated", 1, -1) * (weight * row_sum).sum(1).flatten()
        return Gradients(dq, dk, dv, dsinks)


def tiles(call, fault):
    return (Tile(call, block, fault) for block in reference.blocks(call, torch.float32))


def attention(call, fault=None):
    out, lse = torch.zeros(call.out_shape), torch.full(call.q.shape[:2], -math.inf)
    for tile in tiles(call, fault):
        out[tile.block.rows], lse[tile.block.rows] = map(reference.by_query, (tile.out, tile.lse[..., 0]))
    return out.to(call.out_dtype or call.dtype), lse


def gradients(call, cotangents, fault=None):
    total = backward.zeros(call)
    for tile in tiles(call, fault):
        if fault == "forks not added":
            total.dk[tile.block.slots] = total.dv[tile.block.slots] = 0
        backward.add(total, call, tile.block, tile.backward(cotangents))
    return Gradients(*(x if x is None else x.to(call.dtype) for x in total[:3]), total.dsinks)
