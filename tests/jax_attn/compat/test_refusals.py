"""Errors name the argument as the caller knows it."""

import jax
import numpy as np
import pytest

from jax_attn import compat


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


ROWS, PAGES, NEW, ANGLES = zeros(2, 16, 2, 32), zeros(5, 8, 2, 32), zeros(2, 3, 2, 32), zeros(16, 8)
APPEND = {"k": NEW, "v": NEW, "cache_seqlens": 4}
ROTARY = APPEND | {"rotary_cos": ANGLES, "rotary_sin": ANGLES}
PAGED = {"k_cache": PAGES, "v_cache": PAGES, "block_table": [[0, 1], [2, 3]]}
PAGED_VARLEN = {"k": PAGES, "v": PAGES, "block_table": [[0, 1], [2, 3]]}
CSR = {
    "k_cache": PAGES,
    "v_cache": PAGES,
    "kv_indptr": [0, 2, 3],
    "kv_indices": [4, 0, 1],
    "kv_last_page_len": [8, 3],
}

SOUND = {
    "flash_attn_with_kvcache": {"q": zeros(2, 3, 4, 32), "k_cache": ROWS, "v_cache": ROWS},
    "flash_attn_varlen_func": {
        "q": zeros(5, 4, 32),
        "k": zeros(20, 2, 32),
        "v": zeros(20, 2, 32),
        "cu_seqlens_q": [0, 2, 5],
        "cu_seqlens_k": [0, 9, 20],
        "max_seqlen_q": 3,
        "max_seqlen_k": 11,
    },
    "flashinfer_paged_prefill": {"q": zeros(5, 4, 32), "qo_indptr": [0, 2, 5], **CSR},
    "flashinfer_paged_decode": {"q": zeros(2, 4, 32), **CSR},
}

FAULTS = {
    "flash_attn_with_kvcache": [
        ({"q": [1.0]}, TypeError, "q is a list"),
        ({"q": zeros(6, 4, 32)}, ValueError, r"q has shape \(6, 4, 32\); it must be \[batch, q_len,"),
        ({"q": zeros(2, 3, 4, 32, dtype=np.int32)}, TypeError, "q has dtype int32"),
        ({"q": zeros(2, 3, 4, 32, dtype=np.float32)}, TypeError, "float32.*k_cache"),
        ({"q": zeros(2, 3, 5, 32)}, ValueError, "q has 5 heads and k_cache has 2"),
        ({"q": zeros(2, 3, 4, 64)}, ValueError, "k_cache has shape.*q sets head_dim to 64"),
        ({"q": zeros(3, 3, 4, 32)}, ValueError, "k_cache has 2 rows and q has 3 sequences"),
        ({"v_cache": ROWS[:, :8]}, ValueError, "v_cache has shape.*k_cache sets max_len to 16"),
        ({"k_cache": ROWS[:, :, :0], "v_cache": ROWS[:, :, :0]}, ValueError, "k_cache has shape.*at least 1"),
        (APPEND | {"v": None}, ValueError, "k is given and v is None"),
        (APPEND | {"k": None}, ValueError, "v is given and k is None"),
        (APPEND | {"cache_seqlens": None}, ValueError, "k is given and cache_seqlens is None"),
        (APPEND | {"v": NEW[:, :2]}, ValueError, "v has shape.*k sets new_len to 3"),
        (APPEND | {"cache_seqlens": [0, 14]}, ValueError, "sequence 1: cache_seqlens is 14.* 0 to 13"),
        ({"cache_seqlens": -1}, ValueError, "sequence 0: cache_seqlens is -1"),
        ({"cache_seqlens": [2**32 + 1, 1]}, ValueError, "sequence 0: cache_seqlens"),
        ({"cache_seqlens": 2.0}, TypeError, "cache_seqlens has dtype float64"),
        ({"cache_seqlens": [1, 2, 3]}, ValueError, "cache_seqlens has shape.*q sets batch to 2"),
        ({"cache_batch_idx": [0, 2]}, ValueError, "sequence 1: cache_batch_idx is 2.* 0 to 1"),
        (
            {"cache_leftpad": [0, 5], "cache_seqlens": 4},
            ValueError,
            "sequence 1: cache_leftpad is 5.* 0 to 4",
        ),
        (PAGED | {"cache_batch_idx": [0, 1]}, ValueError, "cache_batch_idx is given with block_table"),
        (PAGED | {"cache_leftpad": [0, 1]}, ValueError, "cache_leftpad is given with block_table"),
        (PAGED | {"block_table": [[0, 1], [2]]}, ValueError, "block_table must be a rectangular"),
        (PAGED | {"block_table": [[0, 1], [2, 5]]}, ValueError, r"sequence 1: block_table\[1, 1\] is 5"),
        (PAGED | {"cache_seqlens": 17}, ValueError, "cache_seqlens is 17.*block_table holds 16"),
        (ROTARY | {"k": None, "v": None}, ValueError, "rotary_cos is given and k is None"),
        (ROTARY | {"rotary_sin": None}, ValueError, "rotary_cos is given and rotary_sin is None"),
        (ROTARY | {"rotary_cos": None}, ValueError, "rotary_sin is given and rotary_cos is None"),
        (ROTARY | {"rotary_sin": ANGLES[:9]}, ValueError, "rotary_sin has shape.*positions to 16"),
        (ROTARY | dict.fromkeys(["rotary_cos", "rotary_sin"], zeros(16, 17)), ValueError, "at most 16 col"),
        (
            ROTARY | dict.fromkeys(["rotary_cos", "rotary_sin"], ANGLES[:6]),
            ValueError,
            "rotary_cos has 6 rows",
        ),
        ({"softmax_scale": "1"}, TypeError, "^softmax_scale "),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"window_size": 3}, TypeError, "window_size is 3"),
        ({"softcap": float("nan")}, ValueError, "softcap is nan"),
        ({"alibi_slopes": zeros(3, dtype=np.float32)}, ValueError, "alibi_slopes has shape"),
        ({"num_splits": -1}, ValueError, "num_splits is -1"),
        ({"num_splits": 1.5}, TypeError, "num_splits is 1.5"),
    ],
    "flash_attn_varlen_func": [
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p is 0.1"),
        ({"q": zeros(5, 3, 32)}, ValueError, r"q has shape \(5, 3, 32\) and k has.*multiple"),
        ({"k": PAGES}, ValueError, r"k has shape.*\[total_k, "),
        ({"block_table": [[0], [1]]}, ValueError, r"k has shape.*\[num_blocks, "),
        ({"alibi_slopes": np.ones((3, 4))}, ValueError, "alibi_slopes has shape.*sets batch to 2"),
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_q": [1, 2, 5]}, ValueError, "cu_seqlens_q starts at 1"),
        ({"cu_seqlens_q": [0, 2, 6]}, ValueError, "sequence 1: cu_seqlens_q goes from 2 to 6.*5 rows of q"),
        ({"cu_seqlens_k": [0, 20]}, ValueError, "cu_seqlens_k has shape"),
        ({"cu_seqlens_k": [0, 9, 8]}, ValueError, "sequence 1: cu_seqlens_k goes from 9 to 8"),
        ({"cu_seqlens_k": [0, 9, 21]}, ValueError, "sequence 1: cu_seqlens_k.*20 rows of k"),
        (
            PAGED_VARLEN | {"cu_seqlens_k": [0, 17, 20]},
            ValueError,
            "sequence 0: .*cu_seqlens_k is 17.*block_table",
        ),
        (PAGED_VARLEN | {"block_table": [[0, 1]]}, ValueError, "block_table has shape.*batch to 2"),
    ],
    "flashinfer_paged_prefill": [
        ({"qo_indptr": [0, 3, 2]}, ValueError, "sequence 1: qo_indptr goes from 3 to 2"),
        ({"kv_indptr": [0, 3]}, ValueError, "kv_indptr has shape"),
        ({"sm_scale": float("inf")}, ValueError, "^sm_scale is inf"),
    ],
    "flashinfer_paged_decode": [
        ({"kv_indptr": [0, 3]}, ValueError, "kv_indptr has 2 entries; the 2 sequences of q need 3"),
        ({"kv_indptr": [0, 2, 4]}, ValueError, "sequence 1: kv_indptr.*3 entries of kv_indices"),
        ({"kv_indices": [4, 0, 5]}, ValueError, r"sequence 1: kv_indices\[2\] is 5"),
        ({"kv_last_page_len": [9, 3]}, ValueError, "sequence 0: kv_last_page_len is 9.* 0 to 8"),
        ({"kv_last_page_len": [8]}, ValueError, r"kv_last_page_len has shape \(1,\)"),
        ({"kv_last_page_len": None}, ValueError, "kv_last_page_len is None; with pages of 8"),
    ],
}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [pytest.param(name, *fault, id=fault[2]) for name, faults in FAULTS.items() for fault in faults],
)
def test_bad_input(name, change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(compat, name)(**SOUND[name] | change))


TABLE, LENGTHS = np.int32([[0, 1], [2, 3]]), np.int32([9, 20])
BY_POSITION = {
    "flash_mla_with_kvcache": (zeros(2, 1, 4, 32), zeros(4, 16, 1, 32), TABLE, LENGTHS, 32, None, None),
    "ragged_paged_attention": (
        zeros(5, 4, 32),
        zeros(4, 16, 4, 32),
        LENGTHS,
        TABLE,
        np.int32([0, 2, 5]),
        np.int32([2]),
    ),
}


@pytest.mark.parametrize("name", [*SOUND, *BY_POSITION])
def test_implementation_reaches_the_library(name):
    args, keywords = BY_POSITION.get(name, ()), SOUND.get(name, {})

    def trace(implementation):
        return jax.eval_shape(lambda: getattr(compat, name)(*args, **keywords, implementation=implementation))

    assert jax.tree.leaves(trace("xla"))[0].shape == (args[0] if args else keywords["q"]).shape
    with pytest.raises(ValueError, match="implementation is 'triton'"):
        trace("triton")


@pytest.mark.parametrize(
    ("option", "value"), [("causal", True), ("window_size", (1, 1)), ("softcap", 1.0), ("dropout_p", 0.0)]
)
def test_a_traced_option(option, value):
    with pytest.raises(TypeError, match=f"{option} is traced"):
        jax.jit(compat.flash_attn_varlen_func)(**SOUND["flash_attn_varlen_func"], **{option: value})
