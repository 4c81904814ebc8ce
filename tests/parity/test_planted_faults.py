"""The built-in cases catch faults planted in an emulated kernel, and pass the same kernel without them."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import pytest

from parity._src import runner
from parity._src.cases import suites

CASES = suites.all_cases("cpu")
TILE = 64


def to_bfloat16(x):
    return jax.lax.reduce_precision(x, 8, 7)  # XLA may drop a pair of casts.


def emulated_attention(fault, q, k_cache, v_cache, page_table, kv_lens, cu_q_lens=None, **options):
    """Causal split-KV attention for one sequence, rounding where a tensor-core kernel rounds."""

    def planted(name, wrong, right):
        return wrong if fault == name else right

    (rows, q_heads, head_dim), kv_heads = q.shape, k_cache.shape[2]
    k, v = (x[page_table[0]].reshape(-1, kv_heads, head_dim).astype("float32") for x in (k_cache, v_cache))
    key = jnp.arange(len(k))
    position = jnp.arange(rows)[:, None] + planted("top-left causal", 0, kv_lens[0] - rows)
    visible = (key <= position) & (key < kv_lens[0] - planted("length short by one", 1, 0))
    if (left := options["window_size"][0]) >= 0:
        visible &= key >= position - left - planted("window wide by one", 1, 0)
        visible &= key >= position - left + planted("window narrow by one", 1, -1)
    v = planted("values not masked", v, jnp.where(visible.any(0)[:, None, None], v, 0))

    grouped = q.astype("float32").reshape(rows, kv_heads, -1, head_dim)
    scores = jnp.einsum("qhgd,khd->kqhg", grouped, k, precision="highest") * head_dim**-0.5
    scores = planted("16-bit scores", to_bfloat16(scores), scores)
    scores = jnp.where(visible.T[:, :, None, None], scores, -jnp.inf)

    def attend_split(scores, v):  # [tiles, TILE, ...]
        top = scores.max((0, 1))
        weights = jnp.exp(scores - top)

        def add_tile(total, tile):
            total += jnp.einsum("kqhg,khd->qhgd", *tile, precision="highest")
            return planted("16-bit accumulator", to_bfloat16(total), total), None

        total, _ = jax.lax.scan(add_tile, jnp.zeros_like(grouped), (to_bfloat16(weights), v))
        part = total / weights.sum((0, 1))[..., None]
        return planted("16-bit partials", to_bfloat16(part), part), top + jnp.log(weights.sum((0, 1)))

    splits = options["num_splits"] or 1
    parts, lses = jax.vmap(attend_split)(*(x.reshape(splits, -1, TILE, *x.shape[1:]) for x in (scores, v)))
    lse = jax.nn.logsumexp(lses, axis=0)
    out = (parts * jnp.exp(lses - lse)[..., None]).sum(0)
    lse = planted("base-2 LSE", lse / math.log(2), lse)
    return out.reshape(q.shape).astype(q.dtype), lse.reshape(rows, q_heads)


@functools.cache
def emulation(fault):
    return dataclasses.replace(runner.UNFUSED, paged_attention=functools.partial(emulated_attention, fault))


HIDDEN_BY_RANDOM_DATA = [
    ("16-bit partials", "rounded-partials-2"),
    ("16-bit partials", "rounded-partials-16"),
    ("16-bit accumulator", "rounded-partials-1"),
    ("16-bit scores", "large-scores"),
    ("length short by one", "loud-last-key"),
]
CAUGHT_BY_BOTH_KERNELS_CASES = [
    *HIDDEN_BY_RANDOM_DATA,
    ("window wide by one", "window-left-edge"),
    ("window narrow by one", "window-left-edge"),
    ("values not masked", "nan-in-tail"),
    ("values not masked", "inf-behind-window"),
    ("base-2 LSE", "lse-base"),
]


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        *((fault, f"{name}-decode") for fault, name in CAUGHT_BY_BOTH_KERNELS_CASES),
        *(
            pytest.param(fault, f"{name}-prefill", marks=pytest.mark.full)
            for fault, name in CAUGHT_BY_BOTH_KERNELS_CASES
        ),
        ("top-left causal", "causal-alignment"),
    ],
)
def test_the_fault_is_caught(fault, name):
    case = CASES[f"field/{name}"]
    assert runner.run_case(case, "xla", emulation(None)).status == "passed"
    assert runner.run_case(case, "xla", emulation(fault)).status == "mismatch"


def append_with_negative_indices_wrapping(k_cache, v_cache, k_new, v_new, page_table, kv_lens, **_):
    page, slot = jnp.divmod(kv_lens - 1, k_cache.shape[1])
    where = page_table[jnp.arange(len(kv_lens)), page], slot
    return k_cache.at[where].set(k_new), v_cache.at[where].set(v_new)


def test_a_stray_append_is_caught_though_the_output_is_right():
    subject = dataclasses.replace(runner.UNFUSED, append_kv=append_with_negative_indices_wrapping)
    case = CASES["field/append-padding-decode"]
    assert runner.run_case(dataclasses.replace(case, kv_lens=(70, 1, 2)), "xla", subject).status == "passed"
    result = runner.run_case(case, "xla", subject)
    assert result.status == "mismatch"
    assert result.steps[0].verdict.passed and result.steps[0].cache_matches is False
