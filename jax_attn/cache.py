"""The pools of a whole model, their pages' owners, and each step's metadata. docs/serving.md shows how."""

from jax_attn._src.cache.allocator import OutOfPages, PageAllocator
from jax_attn._src.cache.groups import LayerGroups
from jax_attn._src.cache.pools import PagedKVCache
from jax_attn._src.cache.steps import Step, StepBuilder

__all__ = ["LayerGroups", "OutOfPages", "PageAllocator", "PagedKVCache", "Step", "StepBuilder"]
