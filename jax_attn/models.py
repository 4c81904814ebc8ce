"""A reference decoder on the paged cache, and a loop that generates with it. docs/generation.md has more."""

from jax_attn._src.models.checkpoint import load
from jax_attn._src.models.engine import Engine

__all__ = ["Engine", "load"]
