"""Captures the calls of `jax_attn` and of `jax.nn.dot_product_attention`, under `jit` too."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jax_attn._tools import observing
from parity._src.calls import Arguments
from parity._src.recording import rebinding


@contextlib.contextmanager
def installed(save: Callable[[Arguments], None]) -> Iterator[None]:
    active = True

    def when_it_runs(named: Arguments) -> None:
        leaves, tree = jax.tree.flatten(named)
        arrays = {
            index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)
        }
        static = [None if index in arrays else leaf for index, leaf in enumerate(leaves)]

        def on_host(arrays: dict[int, jax.Array]) -> None:
            if active:  # A function that was compiled ahead of time outlives the block.
                on_cpu = [np.asarray(arrays[i]) if i in arrays else x for i, x in enumerate(static)]
                save(jax.tree.unflatten(tree, on_cpu))

        # JAX cannot order callbacks across devices.
        jax.debug.callback(on_host, arrays, ordered=jax.typeof(named["out"]).sharding.mesh.size <= 1)

    jax.clear_caches()  # What is already traced would not pass through the hook.
    try:
        attend = jax.nn.dot_product_attention
        with observing(when_it_runs), rebinding.rebound({attend: _recording(attend, when_it_runs)}):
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
