"""Checks of shapes and static options, in the names that the peers give their arguments."""

import contextlib
import math
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn

type AnyArray = jax.Array | np.ndarray
type Integers = AnyArray | Sequence[Any]
type Implementation = Literal["xla", "pallas", "interpret"] | jax_attn.Pallas | None


class Shapes:
    """Holds the arrays of one call to the same size wherever they share an axis."""

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[str, int]] = {}

    def __getitem__(self, axis: str) -> int:
        return self._first_seen[axis][1]

    def floats(self, name: str, x: Any, *axes: str) -> AnyArray:
        if not isinstance(x, jax.Array | np.ndarray):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a JAX or NumPy array")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} has dtype {x.dtype}; it must hold floats")
        self._match(name, x.shape, axes)
        return x

    def integers(self, name: str, x: Any, *axes: str) -> AnyArray:
        x = int32(name, x)
        self._match(name, x.shape, axes)
        return x

    def offsets(self, name: str, x: Any) -> AnyArray:
        """Where each sequence starts, and where the last one ends."""
        x = self.integers(name, x, "batch + 1")
        if x.size == 0:
            raise ValueError(f"{name} is empty; it must have one entry more than there are sequences")
        owner, batch = self._first_seen.setdefault("batch", (name, x.size - 1))
        if x.size != batch + 1:
            raise ValueError(
                f"{name} has {x.size} entries; the {batch} sequences of {owner} need {batch + 1}"
            )
        return x

    def _match(self, name: str, shape: tuple[int, ...], axes: tuple[str, ...]) -> None:
        needed = f"{name} has shape {shape}; it must be [{', '.join(axes)}]"
        if len(shape) != len(axes):
            raise ValueError(needed)
        for axis, size in zip(axes, shape, strict=True):
            if jax.export.is_symbolic_dim(size) and axis not in ("num_blocks", "num_pages"):
                raise ValueError(
                    f"{name} has the symbolic shape {shape}; its {axis} must be a fixed size, "
                    "so export one program for each size that you pad to"
                )
            owner, expected = self._first_seen.setdefault(axis, (name, size))
            if size != expected:
                raise ValueError(f"{needed}, and {owner} sets {axis} to {expected}")


def int32(name: str, x: Any) -> AnyArray:
    """What is on the host becomes a NumPy array, whose values can be checked; the rest stays where it is."""
    if not isinstance(x, jax.Array | np.ndarray):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
        try:
            x = jnp.asarray(x) if traced else np.asarray(x)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} must be a rectangular array of integers") from error
        x = x if x.size else x.astype(np.int32)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {x.dtype}; it must hold integers")
    if x.dtype.itemsize > 4:  # Wrapping round could turn an invalid value into a valid one.
        limits = np.iinfo(np.int32)
        x = x.clip(limits.min if x.dtype.kind == "i" else 0, limits.max)
    return x.astype(np.int32)


def static(name: str, value: Any) -> Any:
    """An option as plain Python. PyTorch code often keeps one in an array."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is traced; it must be static, so close over it or list it in static_argnames"
        )
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        value = value.tolist()
    return tuple(static(name, part) for part in value) if isinstance(value, list | tuple) else value


def scalar(name: str, value: Any) -> Any:
    value = static(name, value)
    while isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value


def flag(name: str, value: Any) -> bool:
    if (value := scalar(name, value)) not in (False, True):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def number(name: str, value: Any) -> float:
    if not isinstance(value := scalar(name, value), numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def together(needs: dict[str, tuple[str, ...]], **values: Any) -> None:
    """Each argument that is given must come with those that it `needs`."""
    for name, others in needs.items():
        for other in others:
            if values[name] is not None and values[other] is None:
                raise ValueError(f"{name} is given and {other} is None; {name} needs {' and '.join(others)}")


@contextlib.contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Makes the library's errors about arguments that are passed straight on use the caller's names."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        if error.args and isinstance(message := error.args[0], str):
            error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), message), *error.args[1:])
        raise
