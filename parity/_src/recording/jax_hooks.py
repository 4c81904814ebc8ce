"""Captures the calls of `jax_attn` and of `jax.nn.dot_product_attention`, under `jit` too."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jax_attn
from jax_attn._tools import observing
from parity._src.calls import Arguments
from parity._src.recording import jax_gradients, rebinding


@contextlib.contextmanager
def installed(save: Callable[[Arguments], None], gradients: bool = False) -> Iterator[None]:
    active, traced = True, threading.local()

    def to_host(receive: Callable[[Arguments], None], named: Arguments) -> None:
        leaves, tree = jax.tree.flatten(named)
        arrays = {
            index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)
        }
        static = [None if index in arrays else leaf for index, leaf in enumerate(leaves)]

        def on_host(arrays: dict[int, jax.Array]) -> None:
            if active:  # A function that was compiled ahead of time outlives the block.
                on_cpu = [np.asarray(arrays[i]) if i in arrays else x for i, x in enumerate(static)]
                receive(jax.tree.unflatten(tree, on_cpu))

        # JAX cannot order callbacks across devices.
        alone = all(
            jax.typeof(x).sharding.mesh.size <= 1 for x in arrays.values() if isinstance(x, jax.Array)
        )
        jax.debug.callback(on_host, arrays, ordered=alone)

    def when_it_runs(named: Arguments) -> None:
        if gradients:
            traced.call = named
        to_host(save, named)

    attend = jax.nn.dot_product_attention
    functions: dict[rebinding.Function, rebinding.Function] = {attend: _recording(attend, when_it_runs)}
    for function in (attend, jax_attn.paged_attention, jax_attn.varlen_attention) if gradients else ():
        inner = functions.get(function, function)
        functions[function] = jax_gradients.recording(inner, lambda: vars(traced).pop("call"), to_host, save)
    jax.clear_caches()  # What is already traced would not pass through the hook.
    try:
        with observing(when_it_runs), rebinding.rebound(functions):
            yield
    finally:
        jax.effects_barrier()
        active = False
        jax.clear_caches()


def _recording(function: rebinding.Function, save: Callable[[Arguments], None]) -> rebinding.Function:
    @functools.wraps(function)
    def recording(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        # Its residual is the LSE rounded to q's dtype, which the rule would fail.
        named: Arguments = bound.arguments | {"out": result[0] if isinstance(result, tuple) else result}
        for name in ("query", "key", "value", "out"):
            named[name] = named[name][(None,) * (4 - named[name].ndim)]
        save(named | {"layout": "NHD"})
        return result

    return recording
