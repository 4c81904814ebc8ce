"""Which generation serves a card."""

from jax_attn._src.kernels.arch.ampere import Ampere, InterpretedAmpere
from jax_attn._src.kernels.arch.base import Architecture
from jax_attn._src.kernels.arch.hopper import Hopper
from jax_attn._src.kernels.target import Target


def architecture(target: Target) -> Architecture:
    match target.capability:
        case (9, 0):
            return Hopper(target)
        case (8, _):
            return InterpretedAmpere(target) if target.interpret else Ampere(target)
    raise NotImplementedError(
        "the Pallas kernels need compute capability 8.0 to 9.0, "
        f"and the {target.name} has {target.compute_capability}"
    )
