"""The calls of flash-attn, FlashInfer and FlashMLA, for ported code. docs/porting.md lists what differs."""

from jax_attn._src.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from jax_attn._src.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from jax_attn._src.compat.flashinfer import flashinfer_paged_decode, flashinfer_paged_prefill

__all__ = [
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flash_mla_with_kvcache",
    "flashinfer_paged_decode",
    "flashinfer_paged_prefill",
    "get_mla_metadata",
]
