"""The types of what a kernel holds, so that a signature says where a value lives.

They exist for the reader and for mypy: at trace time each is one of JAX's tracers. A field of a scratch
dataclass holds a declaration on the host and the ref inside the kernel, and has the ref's type in both.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Protocol, Self

from jax import Array
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from jax_attn._src.kernels.jax_private.versions import Accumulator, Ref

# In registers.
type Index = Array  # int32 []
type Predicate = Array  # bool []
type Fragment = Array  # [rows, columns], spread over a warpgroup
type PerRow = Array  # [rows]: one value for each row of a fragment

type Subscript = int | Index | slice | pl.Slice | EllipsisType | tuple[Subscript, ...]


class _Views[T](Protocol):
    def __getitem__(self, index: Subscript, /) -> T: ...


class _Ref(Ref):
    at: _Views[Self]  # type: ignore[assignment]
    transpose: Callable[[tuple[int, ...]], Self]  # type: ignore[assignment]

    def __getitem__(self, index: Subscript) -> Array:
        raise NotImplementedError

    def __setitem__(self, index: Subscript, value: ArrayLike) -> None:
        raise NotImplementedError


class GmemRef(_Ref):
    """An array in global memory, or a view of one."""


class SmemRef(_Ref):
    """A buffer in shared memory, or a view of one."""


class Barrier(_Ref):
    """An mbarrier, or an array of them."""


class AccRef(_Ref, Accumulator):
    """The registers that a `wgmma` accumulates into."""
