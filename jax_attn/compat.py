"""Other libraries' calls. docs/porting.md has those from PyTorch, and docs/stacks.md those from JAX."""

from jax_attn._src.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from jax_attn._src.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from jax_attn._src.compat.flashinfer import flashinfer_paged_decode, flashinfer_paged_prefill
from jax_attn._src.compat.ragged import (
    ragged_paged_attention,
    sglang_jax_ragged_paged_attention,
    tpu_inference_ragged_paged_attention,
    tpu_inference_ragged_paged_attention_hd64,
)
from jax_attn._src.compat.stacks import patch

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flash_mla_with_kvcache",
    "flashinfer_paged_decode",
    "flashinfer_paged_prefill",
    "get_mla_metadata",
    "patch",
    "ragged_paged_attention",
    "sglang_jax_ragged_paged_attention",
    "tpu_inference_ragged_paged_attention",
    "tpu_inference_ragged_paged_attention_hd64",
]
