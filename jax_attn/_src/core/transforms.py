"""How the library's functions meet `jit`, `vmap`, `grad` and `shard_map`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

NO_APPEND_GRADIENT = (
    "an append has no gradient; train with varlen_attention, or with paged_attention on pools that you "
    "build with JAX's own operations"
)


def inference_only[R](fn: Callable[..., R]) -> Callable[..., R]:
    """Jits a step of the append, with its keyword-only arguments static. Differentiating it is an error."""
    parameters = inspect.signature(fn).parameters.values()

    @functools.partial(jax.jit, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY])
    @functools.wraps(fn)
    def wrapped(*arrays: Any, **static: Any) -> Any:
        return fn(*without_gradient(arrays, NO_APPEND_GRADIENT), **static)

    return wrapped


def without_gradient[T](tree: T, refusal: str) -> T:
    """The same arrays. Differentiating with respect to one raises NotImplementedError."""
    return _refusing(tree, refusal) if jax.tree.leaves(tree) else tree


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _refusing(tree: Any, refusal: str) -> Any:
    return tree


@_refusing.defjvp
def _refuse_gradient(refusal: str, *_: Any) -> NoReturn:
    raise NotImplementedError(refusal)


def on_host(function: Callable[[Any], None], tree: Any, refusal: str) -> None:
    """Calls `function` on `tree` as NumPy arrays, once for each index of a `vmap`. Refuses `jit`."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]

    def call(*values: Any) -> None:
        known = dict(enumerate(leaves)) | dict(zip(traced, values, strict=True))
        function(jax.device_get(jax.tree.unflatten(structure, known.values())))

    if traced:
        _on_host.bind(*(leaves[index] for index in traced), call=call, refusal=refusal)
    else:
        call()


def _each_on_host(values: Any, axes: Any, **params: Any) -> tuple[tuple[()], tuple[()]]:
    pairs = list(zip(values, axes, strict=True))
    for index in range(next(x.shape[axis] for x, axis in pairs if axis is not None)):
        own = (x if axis is None else lax.index_in_dim(x, index, axis, keepdims=False) for x, axis in pairs)
        _on_host.bind(*own, **params)
    return (), ()


def _refuse_trace(*_: Any, call: Any, refusal: str) -> NoReturn:
    raise TypeError(refusal)


_on_host = Primitive("on_host")
_on_host.multiple_results = True
_on_host.def_impl(lambda *values, call, refusal: call(*values) or ())
_on_host.def_abstract_eval(_refuse_trace)
batching.primitive_batchers[_on_host] = _each_on_host


def vary_like[T](tree: T, others: Any) -> T:
    """Under `shard_map`, marks each array of `tree` as varying over every axis that one of `others` does."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree)


def kernel_refs(tree: Any) -> Any:
    """Refs through which a kernel updates the arrays of `tree`. Pass what is frozen from them to `vary_like`.

    Pallas refuses a ref that varies under `shard_map`, and JAX has no operation that drops the mark.
    """
    return jax.tree.map(lambda x: jax.new_ref(_unmark.bind(x) if _varying_axes(x) else x), tree)


_unmark = Primitive("unmark_varying")
_unmark.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_unmark, lambda _, x: [x])


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying
