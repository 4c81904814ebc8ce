"""Judges a kernel's results against XLA's, for `Pallas(check=True)` and for a kernel's first use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._src import append
from jax_attn._src.call import Call
from jax_attn._src.core.integers import owner
from jax_attn._src.core.kv_format import PackedLatent, real
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import vary_like
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.kernels.cards import Target
from jax_attn._src.self_check import allowances
from jax_attn._src.xla import attention, backward
from jax_attn._src.xla.magnitudes import norm

type Results = tuple[Array, Array | None, Cache]


class _Worst(NamedTuple):
    """The query and head that use the largest share of their allowance. A share above 1 fails."""

    share: Array
    row: Array
    head: Array
    sequence: Array
    error: Array
    allowance: Array


class _WrongVectors(NamedTuple):
    """Those of one pool that are not what XLA's append leaves there."""

    number: Array
    first: tuple[Array, ...]  # its index in the pool


class _WorstVector(NamedTuple):
    """Likewise the worst of a gradient's vectors."""

    share: Array
    place: tuple[Array, ...]
    error: Array
    allowance: Array


class Findings(NamedTuple):
    rows: dict[str, _Worst]
    pools: list[_WrongVectors]
    gradients: dict[str, _WorstVector]


def checked(kernel: Callable[[Call], Results], call: Call, target: Target) -> Results:
    """The kernel's results, unchanged. The program raises instead if they are wrong."""
    (out, lse, cache), findings = judged(kernel, call)
    passed = _passed(findings, call, target)

    def touched(pool: Array) -> Array:
        first = (0,) * pool.ndim
        return pool.at[first].set(jnp.where(passed, pool[first], 0))

    if not out.size:
        cache = dataclasses.replace(cache, arrays=jax.tree.map(touched, cache.arrays))
    out, lse = jax.tree.map(lambda x: jnp.where(passed, x, jnp.nan), (out, lse))
    return out, lse, cache


def checked_gradients(found: Gradients, given: Backward, target: Target) -> Gradients:
    passed = _passed(
        judged_gradients(lambda *_: found, given.call, given.d_out, given.d_lse), given.call, target
    )
    return jax.tree.map(lambda x: jnp.where(passed, x, jnp.nan), found)


def judged_gradients(
    kernels: Callable[[Array, Array], Gradients], call: Call, d_out: Array, d_lse: Array | None
) -> Findings:
    """`kernels` gets XLA's output and LSE."""
    out, lse, sizes = attention.attend_and_measure(call)
    found = kernels(out.astype(call.out_dtype), lse)
    exact = Backward(
        attention.widened(call), out, lse, d_out, d_lse, found.q is not None, found.k is not None
    )
    want = backward.gradients(exact)

    def worst(got: Array, want: Array, allowance: Array) -> _WorstVector:
        error = norm(_error(got, want))
        undefined = ~jnp.isfinite(norm(want)) | ~jnp.isfinite(allowance)
        share, place = _largest_share(error, allowance, undefined)
        return _WorstVector(share, place, error[place], allowance[place])

    allowed = allowances.of_gradients(call, exact, sizes, want)
    each: Any = zip(found._fields, found, want, allowed, strict=True)
    return Findings({}, [], {f"d{name}": worst(*arrays) for name, *arrays in each if arrays[0] is not None})


def judged(kernel: Callable[[Call], Results], call: Call) -> tuple[Results, Findings]:
    pools: list[_WrongVectors] = []
    contested = jnp.zeros(len(call.q), bool)
    if call.new is None:
        out, lse, cache = kernel(call)
    else:
        # Taken before the kernel writes, or XLA would have to copy the pools.
        before, arrays = lax.optimization_barrier((_fingerprints(call.cache), call.cache.arrays))
        out, lse, cache = kernel(call.with_pools(arrays))
        pools, contested = _judge_append(call, before, _fingerprints(cache))
    out, lse = out.astype(call.out_dtype), lse if call.with_lse else None
    appended = vary_like(dataclasses.replace(call, cache=cache, new=None), call)
    return (out, lse, cache), Findings(
        _judge_rows(appended, out, lse, contested) if out.size else {}, pools, {}
    )


def faults(findings: Findings) -> str:
    """In words. Empty if there is none."""
    rows, pools, gradients = jax.tree.map(lambda x: np.asarray(x).item(), findings)
    in_pools = [
        f"after the append, {name} is wrong in {pool.number} vector(s), the first at {list(pool.first)}"
        for name, pool in zip(("k_cache", "v_cache"), pools, strict=False)
        if pool.number
    ]
    in_rows = [
        f"the {name} is worst at row {worst.row}, head {worst.head} (sequence {worst.sequence}), "
        f"with an error of {worst.error:.3g} where rounding allows {worst.allowance:.3g}"
        for name, worst in rows.items()
        if worst.share > 1
    ]
    in_gradients = [
        f"{name} is worst at {'row, head' if name == 'dq' else 'page, slot, head'} {list(worst.place)}, "
        f"with an error of {worst.error:.3g} where rounding allows {worst.allowance:.3g}"
        for name, worst in gradients.items()
        if worst.share > 1
    ]
    return "; ".join(in_pools + in_rows + in_gradients)


def _judge_rows(call: Call, out: Array, lse: Array | None, contested: Array) -> dict[str, _Worst]:
    want_out, want_lse, sizes = attention.attend_and_measure(call)
    out_allowance, lse_allowance = allowances.of_results(call, want_out, want_lse, sizes)
    row = jnp.arange(len(out), dtype=jnp.int32)
    seq = owner(call.meta.row_bounds(len(out))[0], row)

    spoiled = ~jnp.isfinite(sizes.sum_v)  # An infinite value may become NaN, by a weight that rounds to 0.
    undefined = spoiled | ((sizes.count > 0) & ~jnp.isfinite(norm(call.q) * sizes.max_k)) | contested[:, None]

    def worst(error: Array, allowance: Array) -> _Worst:
        share, (row, head) = _largest_share(error, allowance, undefined)
        return _Worst(share, row, head, seq[row], error[row, head], allowance[row, head])

    verdicts = {"output": worst(norm(_error(out, want_out)), out_allowance)}
    return verdicts if lse is None else verdicts | {"LSE": worst(_error(lse, want_lse), lse_allowance)}


def _largest_share(error: Array, allowance: Array, undefined: Array) -> tuple[Array, tuple[Array, ...]]:
    share = jnp.where(undefined | (error == 0), 0, error / allowance)
    share = jnp.where(jnp.isnan(share), jnp.inf, share)
    return share.max(), jnp.unravel_index(jnp.argmax(share), share.shape)


def _error(got: Array, want: Array) -> Array:
    """A NaN or an infinity is infinitely wrong, unless it is the answer."""
    same = (jnp.isnan(got) & jnp.isnan(want)) | (jnp.isinf(got) & (got == want.astype(got.dtype)))
    error = jnp.abs(got.astype(jnp.float32) - want)
    return jnp.where(same, 0, jnp.where(jnp.isnan(error), jnp.inf, error))


def _judge_append(call: Call, before: Cache, after: Cache) -> tuple[list[_WrongVectors], Array]:
    """Also returns which rows append to the same slot as another. Either token may then stay there."""
    pages, slots = append.destinations(call.meta, before, len(call.q))
    contested = _repeated(pages, slots) & before.holds(pages)
    pairs = zip(after.pools(), call.new_as_stored(), strict=False)  # A latent pool takes K alone.
    either = functools.partial(jnp.where, contested[:, None, None])
    written = tuple(
        jax.tree.map(either, pool.read(pages, slots), _fingerprint_of(new)) for pool, new in pairs
    )
    expected = before.write(pages, slots, written)

    def wrong(got: Any, want: Any) -> _WrongVectors:
        differs = jnp.concatenate(jax.tree.leaves(jax.tree.map(jnp.not_equal, got, want)), -1).any(axis=-1)
        return _WrongVectors(differs.sum(), jnp.unravel_index(jnp.argmax(differs), differs.shape))

    return list(map(wrong, after.arrays, expected.arrays)), contested


def _repeated(pages: Array, slots: Array) -> Array:
    pages, slots, rows = lax.sort((pages, slots, jnp.arange(len(pages))), num_keys=2)
    as_next = jnp.pad((pages[1:] == pages[:-1]) & (slots[1:] == slots[:-1]), 1)
    return (as_next[1:] | as_next[:-1])[jnp.argsort(rows)]


def _fingerprints(cache: Cache) -> Cache:
    """A cache of head_dim 1, which takes an append as the real one does."""
    return dataclasses.replace(cache, arrays=tuple(map(_fingerprint_of, cache.arrays)))


def _fingerprint_of(tokens: Any) -> Any:
    """Of their values and of their scales. In bytes, two NaNs might differ."""
    return jax.tree.map(_fingerprint, real(tokens) if isinstance(tokens, PackedLatent) else tokens)


def _fingerprint(x: Array) -> Array:
    """One uint32 for each vector, which changes if any one element does. All NaNs count as the same."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")).astype(jnp.uint32)
    odd = 2 * lax.broadcasted_iota(jnp.uint32, x.shape, x.ndim - 1) + 1
    mixed = jnp.where(jnp.isnan(x), np.uint32(2**32 - 1), bits) * odd * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)).sum(axis=-1, keepdims=True, dtype=jnp.uint32)


def _passed(findings: Findings, call: Call, target: Target) -> Array:
    """True, or the program raises. A callback runs only if something depends on it."""
    report = functools.partial(_report, setting=_setting(call, target))
    return jax.pure_callback(report, jax.ShapeDtypeStruct((), bool), findings)


def _setting(call: Call, target: Target) -> str:
    return (
        f"The kernels are those for the {target.name}{', interpreted' if target.interpret else ''}, "
        f"on JAX {jax.__version__}; q is {call.q.dtype}{list(call.q.shape)} "
        f"and k_cache is {call.cache.dtype}{list(call.cache.arrays[0].shape)}. "
        "implementation='xla' avoids them"
    )


def _report(findings: Findings, *, setting: str) -> np.bool_:
    if found := faults(findings):
        raise RuntimeError(f"the Pallas kernels and XLA differ: {found}. {setting}")
    return np.True_
