import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jax_attn.compat import flash_attn_func, flash_attn_varlen_func
from tests.jax_attn.compat.sequences import Sequences, assert_same, jitted, memory, offsets

# A chunk, no queries, more queries than keys, no keys, and a whole prompt.
RAGGED = Sequences.random((7, 0, 5, 2, 19), (40, 6, 3, 0, 19), padding=3)
SLOPES = np.linspace(0.02, 0.4, 20, dtype=np.float32).reshape(5, 4)


def arguments(batch, page_size=None):
    if page_size:
        (k, v), table = batch.pools(page_size), batch.table(page_size)
    else:
        (k, v), table = map(np.concatenate, (batch.keys, batch.values)), None
    return {
        "q": batch.q,
        "k": k,
        "v": v,
        "cu_seqlens_q": offsets(batch.q_lens),
        "cu_seqlens_k": offsets(batch.kv_lens),
        "max_seqlen_q": max(batch.q_lens),
        "max_seqlen_k": int(max(batch.kv_lens)),
        "block_table": table,
    }


def test_the_signature_is_flash_attns():
    parameters = inspect.signature(flash_attn_varlen_func).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, "
        "causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, "
        "return_attn_probs=False, block_table=None, implementation=None"
    )
    parameters = inspect.signature(flash_attn_func).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "alibi_slopes=None, deterministic=False, return_attn_probs=False, implementation=None"
    )


def test_sequences_of_one_length():
    batch = Sequences.random((3,) * 5, (8,) * 5)
    options = {"causal": True, "window_size": (4, 0), "softcap": 3.0, "alibi_slopes": SLOPES}
    call = jitted(flash_attn_func, **options, softmax_scale=0.2, return_attn_probs=True)
    out, lse, _ = call(batch.q.reshape(5, 3, 4, 64), np.stack(batch.keys), np.stack(batch.values))
    assert (out.shape, lse.shape) == ((5, 3, 4, 64), (5, 4, 3))
    batch.assert_passes(out.reshape(-1, 4, 64), lse.swapaxes(1, 2).reshape(-1, 4), scale=0.2, **options)


@pytest.mark.parametrize("page_size", [None, 16])
def test_an_eager_call_with_the_defaults(page_size):
    RAGGED.assert_passes(flash_attn_varlen_func(**arguments(RAGGED, page_size)), causal=False)


@pytest.mark.parametrize(
    ("page_size", "options"),
    [
        (None, {"causal": True, "softcap": 3.0, "alibi_slopes": SLOPES}),
        (256, {"causal": False, "window_size": (4, 2), "alibi_slopes": SLOPES[0]}),
        pytest.param(None, {"causal": False, "window_size": (-1, 1)}, marks=pytest.mark.full),
        pytest.param(3, {"causal": True, "window_size": (5, 9)}, marks=pytest.mark.full),
    ],
)
def test_options_under_jit(page_size, options):
    call = jitted(flash_attn_varlen_func, **options, deterministic=True, return_attn_probs=True)
    out, lse, probabilities = call(**arguments(RAGGED, page_size), softmax_scale=0.2)
    RAGGED.assert_passes(out, lse.T, scale=0.2, **options)
    assert probabilities.shape == (0,)


@pytest.mark.full
@pytest.mark.parametrize("page_size", [None, 8])
def test_the_kernels(page_size):
    batch = Sequences.random((5, 3), (11, 3), heads=(2, 1))
    batch.assert_passes(
        flash_attn_varlen_func(**arguments(batch, page_size), causal=True, implementation="interpret")
    )


def test_rows_of_k_outside_the_offsets_have_no_effect():
    call = arguments(RAGGED)
    call |= {name: np.pad(call[name], ((3, 2), (0, 0), (0, 0)), constant_values=np.nan) for name in "kv"}
    call["cu_seqlens_k"] += 3
    RAGGED.assert_passes(flash_attn_varlen_func(**call), causal=False)
    RAGGED.assert_passes(jitted(flash_attn_varlen_func, causal=True)(**call))


@pytest.mark.parametrize(
    "form", ["packed", *(pytest.param(x, marks=pytest.mark.full) for x in ("dense", "paged"))]
)
def test_gradients_are_torchs(form):
    batch = Sequences.random((5, 5), (8, 8), head_dim=16, dtype=np.float32)
    q, k, v = batch.q.reshape(2, 5, 4, 16), np.stack(batch.keys), np.stack(batch.values)

    def attend(q, k, v):
        if form == "dense":
            return flash_attn_func(q, k, v, causal=True)
        if form == "paged":
            k, v, table = k.reshape(4, 4, 2, 16), v.reshape(4, 4, 2, 16), np.arange(4).reshape(2, 2)
        else:  # The keys start after three rows of NaN.
            k, v = (jnp.concatenate([jnp.full((3, 2, 16), np.nan), *x]) for x in (k, v))
            table = None
        bounds = jnp.array([0, 5, 10]), jnp.array([3, 11, 19])
        out = flash_attn_varlen_func(
            q.reshape(10, 4, 16), k, v, *bounds, 5, 8, causal=True, block_table=table
        )
        return out.reshape(q.shape)

    got = jax.jit(jax.grad(lambda *own: jnp.sin(attend(*own)).sum(), (0, 1, 2)))(q, k, v)
    given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v)]
    torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in given), torch.ones(5, 8, dtype=bool).tril(3), enable_gqa=True
    ).sin().sum().backward()
    for gradient, x in zip(got, given, strict=True):
        np.testing.assert_allclose(gradient, x.grad, atol=1e-5)


def test_no_keys_at_all_give_zero():
    batch = Sequences.random((2, 1), (0, 0))
    assert_same(flash_attn_varlen_func(**arguments(batch)), np.zeros_like(batch.q))


def test_bad_key_offsets_on_the_device_spoil_only_their_sequence():
    call = arguments(RAGGED)
    attend = jitted(flash_attn_varlen_func, causal=True)
    sound = np.array(attend(**call))
    for entry, value, first, end in (5, 48, 14, 33), (5, 69, 14, 33), (0, -1, 0, 7), (3, 99, 7, 14):
        want, bounds = sound.copy(), call["cu_seqlens_k"].copy()
        want[first:end], bounds[entry] = np.nan, value
        assert_same(attend(**call | {"cu_seqlens_k": bounds}), want)
    assert np.isnan(np.float32(attend(**call | {"cu_seqlens_q": call["cu_seqlens_q"] + 1}))).all()


@pytest.mark.full
def test_packed_keys_are_not_copied():
    def temporaries(total_k):
        q, k = (jax.ShapeDtypeStruct((rows, 4, 128), jnp.bfloat16) for rows in (32, total_k))
        bounds = jax.ShapeDtypeStruct((3,), jnp.int32)
        return memory(flash_attn_varlen_func, q, k, k, bounds, bounds, 16, total_k).temp_size_in_bytes

    assert temporaries(2**17) <= temporaries(2**10) + 2**17
