"""`jax.grad` on XLA: what has a gradient, JAX's other transformations round it, and its memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from jax_attn._src.xla import ordered_sums
from tests.jax_attn.calls import assert_same_bits

pytestmark = pytest.mark.optimised
# Two forks of a prompt of 9 tokens, a sequence that holds one page twice, and one without keys.
TABLE = np.int32([[5, 1, 3, -1], [5, 1, 0, 6], [2, 2, -1, -1], [-1] * 4])
KV_LENS, CU_Q_LENS = np.int32([11, 14, 6, 0]), np.int32([0, 11, 16, 18, 19])


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def dense(q, k, v, sinks):
    outs, lses = [], []
    for row, keys, start, stop in zip(TABLE[:3], KV_LENS, CU_Q_LENS, CU_Q_LENS[1:], strict=False):
        own_k, own_v = (x[row].reshape(-1, 2, 8)[:keys].repeat(2, axis=1) for x in (k, v))
        scores = jnp.einsum("qhd,khd->qhk", q[start:stop], own_k) / 8**0.5
        scores = jnp.where(np.tri(stop - start, keys, keys - stop + start, bool)[:, None], scores, -jnp.inf)
        lses.append(jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), sinks))
        outs.append(jnp.einsum("qhk,khd->qhd", jnp.exp(scores - lses[-1][..., None]), own_v))
    return jnp.concatenate(outs), jnp.concatenate(lses)


def paged(q, k, v, sinks):
    return jax_attn.paged_attention(q, k, v, TABLE, KV_LENS, CU_Q_LENS, sinks=sinks, return_lse=True)


@functools.partial(jax.jit, static_argnums=0)
def results_and_gradients(function, inputs, cotangents):
    results, backward = jax.vjp(function, *inputs)
    return results, backward(cotangents)


def test_forks_add_up_and_what_no_query_sees_reaches_nothing():
    *inputs, d_out, d_lse = normal(0, (21, 4, 8), (8, 4, 2, 8), (8, 4, 2, 8), (4,), (21, 4, 8), (21, 4))
    inputs[3][1] = -np.inf  # This head has no sink.
    _, want = results_and_gradients(dense, inputs, (d_out[:18], d_lse[:18]))
    for pool in inputs[1:3]:
        pool[[4, 7]] = pool[3, 3:] = pool[6, 2:] = np.nan
    inputs[0][18:] = d_out[18:] = d_lse[18:] = np.nan
    results, got = results_and_gradients(paged, inputs, (d_out, d_lse))
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)
    for x, given in zip(got[:3], inputs, strict=False):
        assert not np.asarray(x)[np.isnan(given)].any()
    jax.tree.map(assert_same_bits, results, paged(*inputs))


def test_repeated_slots_reach_the_scatter_once(monkeypatch):
    """A GPU adds those in any order."""
    rng, scatter, places = np.random.default_rng(0), jax.lax.scatter_add_p.impl, []
    pages, slots = rng.integers(-1, 3, (2, 70, 2), np.int32)
    tokens, slots, want = rng.integers(-9, 9, (70, 2, 1)).astype(np.float32), slots % 2, np.ones((4, 2, 2, 1))
    np.add.at(want, (pages, slots, np.arange(2)), tokens)

    def watched(operand, indices, *rest, **params):
        places.extend(place for place in np.reshape(indices, (-1, 3)).tolist() if place[0] >= 0)
        return scatter(operand, indices, *rest, **params)

    monkeypatch.setattr(jax.lax.scatter_add_p, "impl", watched)
    with jax.disable_jit():
        np.testing.assert_array_equal(
            ordered_sums.added(jnp.ones((3, 2, 2, 1)), pages, slots, tokens), want[:3]
        )
    assert len(places) == len(set(map(tuple, places))) == 12


def packed(q, k, v, sinks):
    return jnp.sin(jax_attn.varlen_attention(q, k, v, np.int32([0, 5, 12]), sinks=sinks)).sum()


@functools.cache
def two_calls():
    """Two sets of queries and of sinks on the same keys and values, and each call's gradients."""
    q, k, v, sinks = normal(1, (2, 12, 2, 8), (12, 1, 8), (12, 1, 8), (2, 2))
    gradients = jax.jit(jax.grad(packed, range(4)))
    return (q, k, v, sinks), jax.tree.map(lambda *x: np.stack(x), *map(gradients, q, [k, k], [v, v], sinks))


def by_vmap(q, k, v, sinks):
    return jax.vmap(packed, (0, None, None, 0))(q, k, v, sinks).sum()


def by_scan(q, k, v, sinks):
    layer = jax.checkpoint(lambda total, own: (total + packed(own[0], k, v, own[1]), None))
    return jax.lax.scan(layer, jnp.float32(0), (q, sinks))[0]


def by_shard_map(*inputs):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")

    @jax.shard_map(mesh=mesh, in_specs=(P("x"), P(), P(), P("x")), out_specs=P())
    def on_each(q, k, v, sinks):
        return jax.lax.psum(packed(q[0], k, v, sinks[0]), "x")

    return on_each(*inputs)


@pytest.mark.parametrize("loss", [pytest.param(by_vmap, marks=pytest.mark.full), by_scan, by_shard_map])
def test_grad_of_a_transformed_call(loss):
    inputs, (dq, dk, dv, dsinks) = two_calls()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(jax.grad(loss, range(4)))(*inputs)
    for x, want in zip(got, (dq, dk.sum(0), dv.sum(0), dsinks), strict=True):
        np.testing.assert_allclose(x, want, atol=1e-5)


@pytest.mark.full
def test_vmap_of_grad():
    inputs, want = two_calls()
    got = jax.jit(jax.vmap(jax.grad(packed, range(4)), (0, None, None, 0)))(*inputs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, want)


def test_merge_states_has_the_gradient_of_its_formula():
    def formula(outs, lses):
        return (jax.nn.softmax(lses, axis=0)[..., None] * outs).sum(0), jax.nn.logsumexp(lses, axis=0)

    outs, lses, d_out, d_lse = normal(2, (4, 3, 1, 8), (4, 3, 1), (3, 1, 8), (3, 1))
    _, want = results_and_gradients(formula, (outs[:2, :2], lses[:2, :2]), (d_out[:2], d_lse[:2]))
    lses[2], lses[3], lses[:, 2] = -np.inf, np.inf, -np.inf
    outs[2:] = outs[:, 2] = d_out[2] = d_lse[2] = np.nan
    _, got = results_and_gradients(jax_attn.merge_states, (outs, lses), (d_out, d_lse))
    for x, y in zip(map(np.array, got), want, strict=True):
        np.testing.assert_allclose(x[:2, :2], y, atol=1e-6)
        assert not x[2:].any() and not x[:, 2].any()


POOL = 8, 4, 2, 8
Q, ZEROS = np.ones((21, 4, 8), np.float32), np.zeros(POOL, np.float32)


def attend(pool=ZEROS, **options):
    return jax_attn.paged_attention(Q, pool, pool, TABLE, KV_LENS, CU_Q_LENS, **options).sum()


def appended(function, *q):
    metadata = TABLE, KV_LENS, CU_Q_LENS
    return lambda x: function(*q, ZEROS, ZEROS, *[jnp.full((21, 2, 8), x)] * 2, *metadata)[0].sum()


WITHOUT_GRADIENT = {
    "respect to scale": lambda x: attend(scale=x),
    "respect to v_scale": lambda x: attend(v_scale=x),
    "respect to alibi_slopes": lambda x: attend(alibi_slopes=jnp.full(4, x)),
    "a quantised pool": lambda x: attend(jnp.full(POOL, x).astype(jnp.float8_e4m3fn)),
    "a quantised pool, because": lambda x: attend(
        jax_attn.Quantized(np.ones(POOL, np.int8), jnp.full((*POOL[:3], 1), x))
    ),
    "an append": appended(jax_attn.append_kv),
    "an append has": appended(jax_attn.append_and_attend, Q),
    "first derivative only": jax.grad(lambda x: attend(sinks=jnp.full(4, x))),
}


@pytest.mark.parametrize("message", WITHOUT_GRADIENT)
def test_what_has_no_gradient_says_so(message):
    with pytest.raises(NotImplementedError, match=message):
        jax.eval_shape(jax.grad(WITHOUT_GRADIENT[message]), 1.0)


@pytest.mark.parametrize("forks", [pytest.param(0, id="packed"), pytest.param(8, marks=pytest.mark.full)])
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(forks):
    def loss(q, k, v, *metadata):
        return (jax_attn.paged_attention if forks else jax_attn.varlen_attention)(q, k, v, *metadata).sum()

    def temporaries(tokens):
        q = jax.ShapeDtypeStruct((tokens, 8, 128), jnp.bfloat16)
        k = jax.ShapeDtypeStruct((tokens // 64, 64, 2, 128) if forks else (tokens, 2, 128), q.dtype)
        shapes = [(forks, tokens // 64), (forks,), (forks + 1,)] if forks else [(2,)]
        metadata = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
        compiled = jax.jit(jax.grad(loss, range(3))).lower(q, k, k, *metadata).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    small, large = temporaries(2**14), temporaries(10 * 2**14)
    assert large <= 11 * small and large <= 8 * (10 * 2**14 * 8 * 128 * 2)  # That is 8 times q.
