"""The ground truth: paged attention in plain PyTorch."""

from torch_ref.backward import Gradients, paged_attention_gradients, varlen_attention_gradients
from torch_ref.reference import append_kv, paged_attention, varlen_attention
from torch_ref.scaled import Quantized

__all__ = [
    "Gradients",
    "Quantized",
    "append_kv",
    "paged_attention",
    "paged_attention_gradients",
    "varlen_attention",
    "varlen_attention_gradients",
]
