"""`jax.grad` of a call: what has a gradient, and the rule that joins a forward pass to a backward one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_attn._src.call import Call, Result
from jax_attn._src.core import kv_format
from jax_attn._src.core.transforms import NO_APPEND_GRADIENT, vary_like, without_gradient
from jax_attn._src.cotangents import Backward, Gradients

_ONLY_ONCE = "jax_attn's attention has a first derivative only; use jax.nn.dot_product_attention for more"
_CONSTANTS = {"slopes": "alibi_slopes"}  # The arguments whose fields have another name.


def differentiable(
    forward: Callable[[Call], Result], backward: Callable[[Backward], Gradients]
) -> Callable[[Call], Result]:
    """Neither needs a rule for `grad`, and `backward` none for `vmap`."""

    def forward_rule(marked: Call) -> tuple[Result, Backward]:
        call = without_gradient(custom_vjp_primal_tree_values(marked), _ONLY_ONCE)
        out, lse, _ = forward(dataclasses.replace(call, with_lse=True))
        assert lse is not None
        of_pools = any(pool.perturbed for pool in jax.tree.leaves(marked.cache.arrays))
        saved = Backward(call, out, lse, out, None, marked.q.perturbed, of_pools)
        return (out, lse if call.with_lse else None, ()), saved

    def backward_rule(saved: Backward, cotangents: Any) -> tuple[Call]:
        (d_out, d_lse, _), call = cotangents, saved.call
        d_out = jnp.zeros_like(saved.out) if isinstance(d_out, SymbolicZero) else d_out
        given = dataclasses.replace(
            saved, d_out=d_out, d_lse=None if isinstance(d_lse, SymbolicZero) else d_lse
        )
        given = without_gradient(given, _ONLY_ONCE)
        found = Gradients()
        if call.q.size and (given.of_q or given.of_pools):
            found = vary_like(jax.custom_batching.sequential_vmap(backward)(given), call)
        none = jax.tree.map(lambda _: None, call)
        sinks = None if call.params.sinks is None else given.d_sinks()
        pools = none.cache.arrays if found.k is None or found.v is None else given.as_pools(found.k, found.v)
        return (_with(none, found.q, pools, sinks),)

    attend = jax.custom_vjp(forward)
    attend.defvjp(forward_rule, backward_rule, symbolic_zeros=True)

    def guarded(call: Call) -> Result:
        if call.new is not None:
            return forward(without_gradient(call, NO_APPEND_GRADIENT))
        call = _refusing_the_rest(call)
        # Under `shard_map`, the transpose of this sums the gradient of an array that devices share.
        return attend(_with(call, *vary_like((call.q, call.cache.arrays, call.params.sinks), call)))

    return guarded


def _with(call: Call, q: Array | None, pools: tuple[Any, ...], sinks: Array | None) -> Call:
    params = dataclasses.replace(call.params, sinks=sinks)
    return dataclasses.replace(call.with_pools(pools), q=q, params=params)


def _refusing_the_rest(call: Call) -> Call:
    """The rule would give these a gradient of 0, which is wrong."""

    def constant(tree: Any, name: str, why: str = "") -> Any:
        advice = "pass it through jax.lax.stop_gradient"
        return without_gradient(tree, f"jax_attn has no gradient with respect to {name}{why}; {advice}")

    rounded = ", because rounding to 8 bits has none"
    if kv_format.is_quantised(call.cache.dtype):
        call = call.with_pools(constant(call.cache.arrays, "a quantised pool", rounded))
    if kv_format.is_quantised(call.q.dtype):
        call = dataclasses.replace(call, q=constant(call.q, "q in FP8", rounded))
    params = {
        name: value if name == "sinks" else constant(value, _CONSTANTS.get(name, name))
        for name, value in vars(call.params).items()
    }
    return dataclasses.replace(call, params=type(call.params)(**params))
