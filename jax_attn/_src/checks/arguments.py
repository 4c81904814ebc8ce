"""Checks of ranks, dtypes and static options. They run at trace time and name what is wrong."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.core.mask import MAX_POSITION, Mask, Side

type AnyArray = jax.Array | np.ndarray

FLOATS: tuple[Any, ...] = (jnp.bfloat16, jnp.float16, jnp.float32)


def floats(name: str, x: Any, axes: tuple[str, ...], dtypes: tuple[Any, ...] = FLOATS) -> None:
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a JAX or NumPy array")
    _rank(name, x, axes)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {_names(dtypes)}")


def integers(name: str, x: Any, axes: tuple[str, ...]) -> AnyArray:
    x = array(name, x, f"[{', '.join(axes)}]; pad short rows with -1")
    _rank(name, x, axes)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {x.dtype}; it must hold integers")
    fixed(name, x, axes)
    return x


def fixed(name: str, x: AnyArray, axes: tuple[str, ...], *, but: tuple[str, ...] = ()) -> None:
    """Tiles and work lists are sized by these axes as the call is traced."""
    for axis, size in zip(axes, x.shape, strict=True):
        if jax.export.is_symbolic_dim(size) and axis not in but:
            raise ValueError(
                f"{name} has the symbolic shape {x.shape}; its {axis} must be a fixed size, "
                "so export one program for each size that you pad to"
            )


def parts(outs: Any, lses: Any) -> tuple[AnyArray, AnyArray]:
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    floats("outs", outs, ("parts", "total_q", "heads", "head_dim"))
    floats("lses", lses, ("parts", "total_q", "heads"))
    if lses.shape != outs.shape[:3]:
        raise ValueError(f"lses has shape {lses.shape}; outs needs it to be {outs.shape[:3]}")
    return outs, lses


def mask(causal: Any, window_size: Any, chunk: Any = None) -> Mask:
    is_pair = isinstance(window_size, tuple | list) or (
        isinstance(window_size, jax.Array) and window_size.ndim == 1
    )
    if not is_pair or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be two ints, (left, right)")

    def side(value: Any) -> Side:
        if isinstance(value, jax.Array):
            return int32(integers("a side of window_size", value, ())).reshape(1)
        if not _is_int(value):
            raise TypeError(f"window_size is {window_size!r}; it must be two ints, (left, right)")
        if value < -1:
            raise ValueError(
                f"window_size is {window_size!r}; each side must be 0 or more, or -1 for unbounded"
            )
        return int(value) if 0 <= value < 2 * MAX_POSITION else None

    left, right = map(side, window_size)
    chunk = None if chunk is None else min(positive("attention_chunk", chunk), 2 * MAX_POSITION)
    return Mask(left, 0 if flag("causal", causal) else right, chunk)


def int32(x: AnyArray) -> AnyArray:
    limits, own = np.iinfo(np.int32), np.iinfo(x.dtype)
    if own.max > limits.max:  # Wrapping round could turn an invalid value into a valid one.
        x = x.clip(max(own.min, limits.min), limits.max)
    return x.astype(np.int32)


def booleans(name: str, x: Any, axes: tuple[str, ...]) -> AnyArray:
    """Integers count as they do in Python. Floats are refused: an additive mask means the opposite."""
    x = array(name, x, f"[{', '.join(axes)}]")
    _rank(name, x, axes)
    if not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{name} has dtype {x.dtype}; it must be bool, true where a key is seen")
    return x.astype(bool)


def scale(value: Any, head_dim: int) -> tuple[float, AnyArray | None]:
    """The static factor and the traced one."""
    if value is None:
        return head_dim**-0.5, None
    if isinstance(value, jax.Array):
        return 1.0, reals("scale", value, [()]).reshape(1)
    return _finite("scale", value), None


def softcap(value: Any) -> float | None:
    if value is not None and _finite("softcap", value) <= 0:
        raise ValueError(f"softcap is {value}; it must be positive, or None or 0 for no cap")
    return None if value is None else float(value)


def reals(name: str, x: Any, shapes: list[tuple[int, ...]]) -> AnyArray:
    """Numbers of one of `shapes`, as float32."""
    x = array(name, x, "of numbers")
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{name} has dtype {x.dtype}; it must hold real numbers")
    if x.shape not in shapes:
        raise ValueError(f"{name} has shape {x.shape}; it must be {' or '.join(map(str, shapes))}")
    return x.astype(np.float32)


def dtype(name: str, value: Any) -> np.dtype:
    if not any(value == jnp.dtype(known) for known in FLOATS):
        raise TypeError(f"{name} is {value!r}; it must be {_names(FLOATS)}")
    return jnp.dtype(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; it must be a static True or False")
    return bool(value)


def positive(name: str, value: Any) -> int:
    if not _is_int(value):
        raise TypeError(f"{name} is {value!r}; it must be a static int")
    if value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 1")
    return int(value)


def array(name: str, x: Any, need: str) -> AnyArray:
    """Lists and numbers become NumPy arrays, which can be checked; what is on the device stays there."""
    if isinstance(x, jax.Array | np.ndarray):
        return x
    on_device = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    try:
        x = jnp.asarray(x) if on_device else np.asarray(x)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must be a rectangular array {need}") from error
    return x if x.size else x.astype(np.int32)


def _finite(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.shape == ():
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be a static number or None")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def _names(dtypes: tuple[Any, ...]) -> str:
    *others, last = (jnp.dtype(dtype).name for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _stacked(name: str, parts: Any) -> Any:
    if not isinstance(parts, list | tuple):
        return parts
    if not parts:
        raise ValueError(f"{name} holds no part; it must hold at least one")
    if len(shapes := {np.shape(part) for part in parts}) > 1:
        raise ValueError(f"{name} holds parts of shapes {sorted(shapes)}; they must match")
    return jnp.stack(parts)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _rank(name: str, x: AnyArray, axes: tuple[str, ...]) -> None:
    if x.ndim != len(axes):
        raise ValueError(
            f"{name} has shape {x.shape}; it must be {f'[{", ".join(axes)}]' if axes else 'a scalar'}"
        )
