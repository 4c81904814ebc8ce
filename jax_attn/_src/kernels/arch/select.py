"""Which generation serves a card."""

import dataclasses

from jax_attn._src.kernels.arch.ampere import Ampere
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.arch.blackwell import Blackwell
from jax_attn._src.kernels.arch.hopper import Hopper
from jax_attn._src.kernels.target import CARDS, Target


def architecture(target: Target) -> Generation:
    if target.interpret:  # The interpreter has no inline PTX. Hopper's kernels stand in for every card's.
        return Hopper(dataclasses.replace(target, shared_bytes=CARDS["H100"].shared_bytes))
    match target.capability:
        case (8, _):
            return Ampere(target)
        case (9, 0):
            return Hopper(target)
        case (10 | 11 | 12, _):
            return Blackwell(target)
    raise NotImplementedError(
        "the Pallas kernels need compute capability 8.0 to 12.x, "
        f"and the {target.name} has {target.compute_capability}"
    )
