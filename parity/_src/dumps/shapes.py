"""Takes a named array out of the arguments, or says what is wrong with it."""

from typing import Any

from torch import Tensor

from jax_attn._tools import BadInput


def take(values: dict[str, Any], name: str, *axes: int | str) -> Tensor:
    if name not in values:
        others = ", ".join(sorted(other for other, value in values.items() if isinstance(value, Tensor)))
        raise BadInput(f"the tensor {name} is missing" + (f"; there are {others}" if others else ""))
    if axes:
        require(name, values[name], *axes)
    return values[name]


def require(name: str, array: Tensor, *axes: int | str) -> None:
    """A number is an axis's size. A word stands for any size but 0."""
    sizes = zip(array.shape, axes, strict=False)
    if array.ndim != len(axes) or any(
        size == 0 if isinstance(axis, str) else size != axis for size, axis in sizes
    ):
        raise BadInput(f"{name} has shape {list(array.shape)} and needs [{', '.join(map(str, axes))}]")
