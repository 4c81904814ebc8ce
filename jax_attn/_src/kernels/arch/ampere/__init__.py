"""Compute capability 8.x, Ampere and Ada: the kernels on `cp.async` and `mma`."""

from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.target import CARDS


class Ampere(Generation):
    @property
    def table(self) -> str:
        return "A100" if self.target.shared_bytes >= CARDS["A100"].shared_bytes else "L40S"
