"""What Mosaic GPU's signatures call a ref. Only mypy needs them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax._src.pallas.mosaic_gpu.core import WGMMAAbstractAccumulatorRef as Accumulator
    from jax._src.state.types import AbstractRef as Ref
else:
    Accumulator, Ref = type("Accumulator", (), {}), object

__all__ = ["Accumulator", "Ref"]
