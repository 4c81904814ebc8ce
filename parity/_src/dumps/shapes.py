"""Takes a named array out of the arguments, or says what is wrong with it."""

from torch import Tensor

from jax_attn._tools import BadInput
from parity._src.calls import Arguments


def take(values: Arguments, name: str, *axes: int | str) -> Tensor:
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


def like_output(given: Arguments) -> Tensor:
    """An array with the shape of q but for V's width."""
    q, paged = take(given, "q"), "k_cache" in given or "kv_cache" in given
    k, v = (
        (given.get("k_cache", given.get("kv_cache")), given.get("v_cache")) if paged else map(given.get, "kv")
    )
    if k is None or not (q.ndim and k.ndim and k.shape[-1]):
        return q
    if q.ndim > 2 and q.shape[-1] != k.shape[-1]:  # Then K is what is wrong.
        return q
    width = v.shape[-1] if v is not None and v.ndim else given.get("v_head_dim") or k.shape[-1]
    return q.new_empty(()).expand(*q.shape[:-1], q.shape[-1] * min(width, 2**20) // k.shape[-1])


def packed_output(name: str, out: Tensor, q: Tensor, *, heads_first: bool) -> Tensor:
    """As [total_q, q_heads, head_dim]. It may be like `q`, or have merged or swapped axes."""
    heads_first = heads_first and q.ndim == 4
    *batch, tokens, heads, head_dim = q.transpose(1, 2).shape if heads_first else q.shape
    shape = _without_ones(*out.shape)
    if out.numel() == q.numel():
        if out.shape == q.shape or out.ndim == 1:
            out = out.reshape(q.shape)
            return (out.transpose(1, 2) if heads_first else out).reshape(-1, heads, head_dim)
        for head_axes in (_without_ones(heads, head_dim), [heads * head_dim]):
            rows, last = shape[: -len(head_axes)], shape[-len(head_axes) :]
            if last == head_axes and (not batch or len(rows) < 2 or rows == [*batch, tokens]):
                return out.reshape(-1, heads, head_dim)
        if shape == _without_ones(*batch, heads, tokens, head_dim):
            return out.reshape(-1, heads, tokens, head_dim).transpose(1, 2).flatten(0, 1)
    raise BadInput(f"{name} has shape {list(out.shape)} and needs {list(q.shape)}")


def _without_ones(*shape: int) -> list[int]:
    return [size for size in shape if size != 1]
