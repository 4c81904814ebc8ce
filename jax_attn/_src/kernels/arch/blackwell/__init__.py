"""Compute capability 10.x to 12.x: the kernels on `cp.async` and `mma`. Nothing here uses `tcgen05`."""

from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.target import CARDS


class Blackwell(Generation):
    @property
    def table(self) -> str:
        return "B200" if self.target.shared_bytes >= CARDS["B200"].shared_bytes else "RTX5090"
