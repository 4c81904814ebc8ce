"""Captures the backward of an attention call in JAX, and leaves the call and its own derivative as they are.

An identity on the results sees the cotangents, and one on the inputs sees the gradients. Their two messages
meet on the host.
"""

import collections
import functools
import hashlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from parity._src.calls import Arguments
from parity._src.recording import rebinding

# Has the function called on the host with these arguments, whenever the traced program gets here.
type ToHost = Callable[[Callable[[Arguments], None], Arguments], None]


def recording(
    function: rebinding.Function,
    last_call: Callable[[], Arguments],
    to_host: ToHost,
    save: Callable[[Arguments], None],
) -> rebinding.Function:
    """`function` starts with q, K and V. After it has run, `last_call` gives what is saved of its forward."""
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def with_taps(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(parameters, args, strict=False)) | kwargs
        owners = {
            gradient: name
            for gradient, name in zip(("dq", "dk", "dv", "dsinks"), (*parameters[:3], "sinks"), strict=True)
            if isinstance(x := named.get(name), jax.Array)
            and jnp.issubdtype(x.dtype, jnp.floating)
            and x.itemsize > 1
        }
        if len(named) < len(args) + len(kwargs) or not any(
            isinstance(named[x], jax.core.Tracer) for x in owners.values()
        ):
            return function(*args, **kwargs)
        # An input that `vmap` or `shard_map` shares gets the sum over their calls, so each is made mapped.
        mapped = jnp.stack(
            [jnp.isnan(x).any() for x in jax.tree.leaves(named) if isinstance(x, jax.Array)]
        ).any()
        inputs = {gradient: jnp.where(mapped, named[name], named[name]) for gradient, name in owners.items()}
        send = functools.partial(to_host, _Meeting(save).arrive)
        which = {"which": [named[name] for name in parameters[:2]]}
        inputs = _tapped(inputs, which, send)
        result: Any = function(**named | {owners[gradient]: x for gradient, x in inputs.items()})
        forward, results = last_call(), result if isinstance(result, tuple) else (result,)
        names = ("d_out",) if forward.get("lse") is None else ("d_out", "d_lse")
        seen = _tapped(dict(zip(names, results, strict=False)), forward | which, send)
        return (*map(seen.get, names), *results[len(names) :]) if isinstance(result, tuple) else seen["d_out"]

    return with_taps


def _tapped(arrays: Arguments, context: Arguments, send: Callable[[Arguments], None]) -> Arguments:
    """The same arrays. The backward sends their cotangents, under the same names, with `context`."""
    leaves, tree = jax.tree.flatten(context)
    traced = {index: jax.lax.stop_gradient(x) for index, x in enumerate(leaves) if isinstance(x, jax.Array)}
    static = [None if index in traced else x for index, x in enumerate(leaves)]

    def backward(traced: dict[int, jax.Array], cotangents: Arguments) -> tuple[Arguments, None]:
        send(jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(static)]) | cotangents)
        return cotangents, None

    identity = jax.custom_vjp(lambda arrays, _: arrays)
    identity.defvjp(lambda arrays, traced: (arrays, traced), backward)
    return identity(arrays, traced)


class _Meeting:
    """Of one place in the program. It may run many times, and on several devices at once."""

    def __init__(self, save: Callable[[Arguments], None]) -> None:
        self.save, self.lock = save, threading.Lock()
        self.waiting: dict[tuple[bytes, bool], list[Arguments]] = collections.defaultdict(list)

    def arrive(self, half: Arguments) -> None:
        which = hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(half.pop("which")))).digest()
        with self.lock:
            if others := self.waiting[which, "d_out" not in half]:
                self.save(others.pop(0) | half)
            else:
                self.waiting[which, "d_out" in half].append(half)
