import functools
import itertools
import math

import pytest
import torch

from torch_ref import (
    Quantized,
    append_kv,
    paged_attention,
    paged_attention_gradients,
    reference,
    varlen_attention,
    varlen_attention_gradients,
)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def ramp_pool(pages=4, page_size=4):
    """With the table [[0, 1, ...]], V[t] = t."""
    v = torch.arange(pages * page_size, dtype=torch.float64).reshape(pages, page_size, 1, 1)
    return torch.ones_like(v), v


def ramp(queries, table, kv_lens, cu_q_lens=None, pool=None, **options):
    """The mean V of each query's visible keys, and how many there are."""
    q = torch.zeros(queries, 1, 1, dtype=torch.float64)
    cu_q_lens = None if cu_q_lens is None else ints(cu_q_lens)
    out, lse = paged_attention(
        q, *(pool or ramp_pool()), ints(table), ints(kv_lens), cu_q_lens, return_lse=True, **options
    )
    return out.flatten().tolist(), lse.exp().flatten().tolist()


def close(*rows):
    return tuple(pytest.approx(row, nan_ok=True, abs=1e-12) for row in rows)


def test_two_keys_worked_by_hand():
    # The scores are 0 and 0.5 * 2 * ln 3, so the weights are 1/4 and 3/4.
    q = torch.tensor([[[2.0, 0.0]]], dtype=torch.float64)
    k = torch.tensor([[0.0, 5.0], [math.log(3), 7.0]], dtype=torch.float64).reshape(1, 2, 1, 2)
    v = torch.tensor([[4.0, 0.0], [8.0, -4.0]], dtype=torch.float64).reshape(1, 2, 1, 2)
    out, lse = paged_attention(q, k, v, ints([[0]]), ints([2]), scale=0.5, return_lse=True)
    assert (out.flatten().tolist(), lse.item()) == close([7, -3], math.log(4))


@pytest.mark.parametrize(
    ("options", "means", "counts"),
    [
        ({}, [1, 1.5, 2], [3, 4, 5]),
        ({"causal": False}, [2, 2, 2], [5, 5, 5]),
        ({"window_size": (1, 0)}, [1.5, 2.5, 3.5], [2, 2, 2]),
        ({"window_size": (0, 3)}, [2, 3, 4], [1, 1, 1]),
        ({"window_size": (0, 1), "causal": False}, [2.5, 3.5, 4], [2, 2, 1]),
        ({"window_size": (-1, 1), "causal": False}, [1.5, 2, 2], [4, 5, 5]),
    ],
)
def test_masks_of_three_queries_on_five_keys(options, means, counts):
    assert ramp(3, [[0, 1]], [5], [0, 3], **options) == close(means, counts)


def test_pages_are_read_in_table_order():
    assert ramp(1, [[3, 1]], [5]) == close([(12 + 13 + 14 + 15 + 4) / 5], [5])


def test_neighbouring_query_heads_share_a_kv_head():
    v = torch.tensor([10.0, 20.0]).reshape(1, 1, 2, 1)
    out = paged_attention(torch.zeros(1, 6, 1), v, v, ints([[0]]), ints([1]))
    assert out.flatten().tolist() == [10, 10, 10, 20, 20, 20]


def test_queries_that_see_no_key_give_zero_and_minus_infinity():
    # More queries than keys, an empty sequence, one with no queries and nonsense metadata, a padded row.
    table, kv_lens = [[1], [-1], [99]], [2, 0, 1000]
    assert ramp(6, table, kv_lens, [0, 4, 5, 5]) == close([0, 0, 4, 4.5, 0, 0], [0, 0, 1, 2, 0, 0])


def test_what_no_query_sees_has_no_effect():
    pool = ramp_pool()
    for cache in pool:
        cache.view(-1)[:5], cache.view(-1)[7:] = math.nan, math.inf
    assert ramp(1, [[-1, 1, 99]], [7], pool=pool, window_size=(1, 0)) == close([5.5], [2])


@pytest.mark.parametrize(("row", "kv_len"), [([0, 4], 5), ([-1, 0], 5), ([0, 1], 9), ([0, 1], -1)])
def test_invalid_metadata_spoils_only_its_sequence(row, kv_len):
    assert ramp(2, [row, [1, 0]], [kv_len, 2]) == close([math.nan, 4.5], [math.nan, 2])


@pytest.mark.parametrize("cu_q_lens", [[1, 2, 3], [0, 2, 1], [0, 2, 4]])
def test_invalid_cu_q_lens_spoils_everything_and_appends_nothing(cu_q_lens):
    assert ramp(3, [[0], [1]], [4, 4], cu_q_lens) == close([math.nan] * 3, [math.nan] * 3)
    assert appended(3, [[0], [1]], [2, 2], cu_q_lens) == [0] * 6


def appended(rows, table, kv_lens, cu_q_lens=None):
    """A zeroed pool of three 2-token pages, after appending the tokens 1, 2, ..."""
    k, v = torch.zeros(2, 3, 2, 1, 1, dtype=torch.bfloat16)
    new = torch.arange(1.0, rows + 1).reshape(rows, 1, 1)
    cu_q_lens = None if cu_q_lens is None else ints(cu_q_lens)
    k_out, v_out = append_kv(k, v, new, -new, ints(table), ints(kv_lens), cu_q_lens)
    assert k_out is k and v_out is v
    assert torch.equal(v, -k)
    return k.flatten().tolist()


@pytest.mark.parametrize(
    ("call", "pool"),
    [
        pytest.param((2, [[2, 0], [1, 1]], [3, 2]), [1, 0, 0, 2, 0, 0], id="decode"),
        pytest.param((3, [[2, 0]], [4], [0, 3]), [2, 3, 0, 0, 0, 1], id="across pages"),
        pytest.param((3, [[1]], [2], [0, 3]), [0, 0, 2, 3, 0, 0], id="negative position"),
        pytest.param((3, [[1]], [2], [0, 1]), [0, 0, 0, 1, 0, 0], id="padded rows"),
        pytest.param((1, [[-1]], [0]), [0] * 6, id="padding sequence"),
        pytest.param((3, [[-1], [3], [0]], [1, 1, 1]), [3, 0, 0, 0, 0, 0], id="pages outside the pool"),
        pytest.param((2, [[1]], [3], [0, 2]), [0, 0, 0, 1, 0, 0], id="past the table"),
    ],
)
def test_append(call, pool):
    assert appended(*call) == pool


def ragged_batch(q_lens, kv_lens, q_heads, kv_heads, dtype, page_size=8, head_dim=16):
    """Dense, padded tensors for flash-attn, and the same values packed and paged."""
    generator = torch.Generator().manual_seed(0)
    batch, width = len(q_lens), -(-max(kv_lens) // page_size)
    q = torch.randn(batch, max(q_lens), q_heads, head_dim, generator=generator).to(dtype)
    k, v = torch.randn(2, batch, width * page_size, kv_heads, head_dim, generator=generator).to(dtype)
    is_query = torch.arange(q.shape[1]) < ints(q_lens)[:, None]
    is_key = torch.arange(k.shape[1]) < ints(kv_lens)[:, None]
    order = torch.randperm(batch * width, generator=generator)
    pools = (x.reshape(-1, page_size, kv_heads, head_dim)[order] for x in (k, v))
    metadata = order.argsort().reshape(batch, width), ints(kv_lens), ints([0, *itertools.accumulate(q_lens)])
    return (q, k, v, is_query, is_key), (q[is_query], *pools, *metadata)


def flash_attention_ref(dense, causal, window_size, upcast):
    testing = pytest.importorskip("flash_attn.cute.testing", reason="needs flash-attn-4")
    window = tuple(None if side == -1 else side for side in window_size)
    out, _, lse = testing.attention_ref(
        *dense, causal=causal, window_size=window, upcast=upcast, return_lse=True
    )
    is_query = dense[3]
    return out[is_query], lse.transpose(1, 2)[is_query]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window_size", [(-1, -1), (5, -1), (-1, 3), (7, 2), (0, 0)])
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(2, 2), (6, 2), (5, 1)])
@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [((1, 1, 1), (40, 1, 17)), ((24,), (24,)), ((9, 0, 20, 1), (33, 12, 20, 8)), ((12, 5), (4, 30))],
    ids=["decode", "prefill", "ragged", "more queries than keys"],
)
def test_agrees_with_flash_attn_in_float64(q_lens, kv_lens, q_heads, kv_heads, window_size, causal):
    dense, paged = ragged_batch(q_lens, kv_lens, q_heads, kv_heads, torch.float64)
    got = paged_attention(*paged, causal=causal, window_size=window_size, return_lse=True)
    want = flash_attention_ref(dense, causal, window_size, upcast=False)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_as_much_as_flash_attns_plain_pytorch(dtype):
    dense, paged = ragged_batch((30, 9), (50, 70), 6, 2, dtype, head_dim=80)
    exact = paged_attention(paged[0].double(), *paged[1:])
    ours, (theirs, _) = paged_attention(*paged), flash_attention_ref(dense, True, (-1, -1), upcast=False)
    assert ours.dtype == dtype
    assert (ours - exact).abs().mean() / (theirs - exact).abs().mean() == pytest.approx(1, abs=0.02)


def test_blocks_are_bounded_and_do_not_change_the_answer(monkeypatch):
    _, paged = ragged_batch((23, 5), (40, 9), 6, 2, torch.float64)
    whole = paged_attention(*paged, window_size=(11, 0), return_lse=True)
    monkeypatch.setattr(reference, "MAX_SCORES", 1000)
    blocks = reference.blocks(reference.Call(*paged, window_size=(11, 0)), torch.float64)
    assert max(6 * block.visible.numel() for block in blocks) <= 1000
    in_blocks = paged_attention(*paged, window_size=(11, 0), return_lse=True)
    torch.testing.assert_close(in_blocks, whole, rtol=0, atol=1e-13)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("names", ["softcap", "alibi", "sinks", "descale", "softcap alibi sinks descale"])
def test_options_agree_with_flash_attn(names, causal):
    testing = pytest.importorskip("flash_attn.cute.testing", reason="needs flash-attn-4")
    q_lens, kv_lens = (9, 1, 20), (33, 12, 20)
    dense, paged = ragged_batch(q_lens, kv_lens, 6, 2, torch.float64)
    generator = torch.Generator().manual_seed(1)
    slopes, sinks, k_scale, v_scale = (torch.rand(s, generator=generator) for s in ((3, 6), 6, 2, 2))
    position = torch.arange(20) + (ints(kv_lens) - ints(q_lens))[:, None]
    distance = (position[:, None, :, None] - torch.arange(40)).abs()
    ours, theirs = {}, {}
    for name in names.split():
        mine, yours = {
            "softcap": ({"softcap": 0.7}, {"softcap": 0.7}),
            "alibi": ({"alibi_slopes": slopes}, {"attn_bias": -slopes[..., None, None].double() * distance}),
            "sinks": ({"sinks": 3 * sinks}, {"learnable_sink": 3 * sinks}),
            "descale": (
                {"k_scale": k_scale, "v_scale": v_scale},
                {"k_descale": k_scale.expand(3, 2), "v_descale": v_scale.expand(3, 2)},
            ),
        }[name]
        ours, theirs = ours | mine, theirs | yours
    out, _, lse = testing.attention_ref(*dense, causal=causal, upcast=False, return_lse=True, **theirs)
    got = paged_attention(*paged, causal=causal, return_lse=True, **ours)
    # flash-attn descales, and adds the sink, in float32.
    atol = 1e-13 if names in ("softcap", "alibi") else 2e-6
    torch.testing.assert_close(got, (out[dense[3]], lse.transpose(1, 2)[dense[3]]), rtol=0, atol=atol)


@pytest.mark.parametrize(("sink", "mean", "count"), [(math.log(3), 0.2, 5), (-math.inf, 0.5, 2)])
def test_a_sink_weighs_as_a_key_with_no_value_unless_there_is_no_other(sink, mean, count):
    sinks = torch.tensor([sink], dtype=torch.float64)
    means, counts = ramp(3, [[0]], [2], [0, 3], sinks=sinks)
    assert (means[::2], counts[::2]) == close([0, mean], [0, count])


@pytest.mark.parametrize(
    ("offset", "means", "counts"),
    [
        (1, [0.5, 1.5], [2, 2]),
        (-1, [0, 0], [0, 1]),
        (5, [4, 0], [1, 0]),
        (2**29, [0, 0], [0, 0]),
        (-(2**29) - 1, [math.nan] * 2, [math.nan] * 2),
    ],
)
def test_q_offsets_place_the_queries(offset, means, counts):
    table = [[0, 1 if offset == 5 else -1]]
    assert ramp(2, table, [5], [0, 2], q_offsets=ints([offset]), window_size=(1, 0)) == close(means, counts)


def test_a_flat_table_is_read_from_each_start():
    starts, kv_lens = ints([1, 0, -1, 2, -7]), [5, 2, 1, 5, 0]
    nan = math.nan
    assert ramp(5, [2, 3, 1], kv_lens, page_starts=starts) == close(
        [11.6, 8.5, nan, nan, 0], [5, 2, nan, nan, 0]
    )


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("NHD", lambda k, v: (k, v)),
        ("HND", lambda k, v: (k.transpose(2, 3), v.transpose(2, 3))),
        ("HPND", lambda k, v: (k.movedim(3, 1), v.movedim(3, 1))),
        ("NH2D", lambda k, v: (torch.stack([k, v], 4), None)),
    ],
)
def test_layouts_and_layers_hold_the_same_tokens(layout, arrange):
    _, (q, k, v, *metadata) = ragged_batch((3, 5), (40, 9), 6, 2, torch.float64)
    new = q[:, :2], q[:, 2:4]

    def layered():
        return arrange(*(torch.stack([torch.zeros_like(x), x]) for x in (k, v)))

    caches = layered()
    for layer in (-1, 2):
        append_kv(*caches, *new, *metadata, layout=layout, layer=layer)
        assert torch.equal(caches[0], layered()[0])
        assert paged_attention(q, *caches, *metadata, layout=layout, layer=layer).isnan().all()
    append_kv(*caches, *new, *metadata, layout=layout, layer=1)
    append_kv(k, v, *new, *metadata)
    torch.testing.assert_close(caches, layered(), rtol=0, atol=0)
    got = paged_attention(q, *caches, *metadata, layout=layout, layer=1, out_dtype=torch.float32)
    torch.testing.assert_close(got, paged_attention(q, k, v, *metadata).float(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "top"), [(torch.float8_e4m3fn, 448), (torch.float8_e5m2, 57344), (torch.float16, math.inf)]
)
def test_append_divides_by_the_scale_and_only_fp8_saturates(dtype, top):
    k, v = torch.zeros(2, 1, 1, 1, 4).to(dtype)
    new = torch.tensor([[[3, 1e6, -math.inf, math.nan]]])
    append_kv(k, v, new, new, ints([[0]]), ints([1]), k_scale=-2.0, v_scale=torch.full((1,), 1e-6))
    inf = math.nan if dtype == torch.float8_e4m3fn else math.inf
    stored = tuple(x.float().flatten().tolist() for x in (k, v))
    assert stored == close([-1.5, -top, inf, math.nan], [top, top, -inf, math.nan])


def test_a_non_finite_value_reaches_only_its_channel_of_the_queries_that_see_it():
    v = torch.tensor([[1, 1], [math.inf, 3], [-math.inf, 5]]).reshape(1, 3, 1, 2)
    out = paged_attention(torch.zeros(3, 1, 2), torch.zeros_like(v), v, ints([[0]]), ints([3]), ints([0, 3]))
    torch.testing.assert_close(
        out[:, 0], torch.tensor([[1, 1], [math.inf, 2], [math.nan, 3]]), equal_nan=True
    )


def test_a_top_k_is_attention_over_the_listed_keys_with_their_repeats():
    q, k, v = torch.randn(3, 9, 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # Blocks of 2, for the last query: block 4 is half past the length, and 5 wholly.
    indices = torch.tensor([[[4, 0, -1, 0], [5, 2, 2**31 - 1, 1]]])
    listed = [8, 0, 1, 0, 1], [4, 5, 2, 3]
    want = [(k[keys, h] @ q[-1, h] / 8**0.5).softmax(0) @ v[keys, h] for h, keys in enumerate(listed)]
    k[6:8] = v[6:8] = k[:2, 1] = v[:2, 1] = math.nan
    paged = k[:, None], v[:, None], torch.tensor([[0, 1, 2, 3, 4, 5, -1, -1, 8]]), torch.tensor([9])
    attend = functools.partial(paged_attention, q[-1:], *paged, topk_indices=indices, topk_block_size=2)
    torch.testing.assert_close(attend()[0], torch.stack(want))
    paged[2][0, 4] = 9
    assert attend()[0].isnan().all(1).tolist() == [False, True]


def test_the_append_scales_each_group_by_its_largest_magnitude():
    new = torch.tensor([[[254.0, -3, 0, 0, 1, math.inf]]])
    pools = [Quantized(torch.ones(1, 2, 1, 6, dtype=torch.int8), torch.ones(1, 2, 1, 3)) for _ in "kv"]
    append_kv(*pools, new, -new, torch.tensor([[0]]), torch.tensor([2]))
    assert pools[0].values.flatten().tolist() == [1] * 6 + [127, -2, 0, 0, 0, 0]
    want = torch.tensor([1, 1, 1, 2, 2.0**-126, math.nan])
    torch.testing.assert_close(pools[1].scales.flatten(), want, rtol=0, atol=0, equal_nan=True)


def test_gradients_are_the_finite_differences_of_the_output_and_the_lse():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    # Two forks that share page 2, in the second of two layers. Page 3 and the last row of q are unused.
    metadata = torch.tensor([[2, 0], [2, 1]]), torch.tensor([5, 6]), torch.tensor([0, 2, 5])
    options = {"softcap": 2.0, "layer": 1, "layout": "HND", "k_scale": torch.tensor([0.5, 2]), "q_scale": 0.7}
    point = normal(6, 4, 8), normal(2, 4, 2, 3, 8), normal(2, 4, 2, 3, 4), normal(4)
    point[1][1, 3] = point[2][0] = math.nan
    d_out, d_lse = normal(6, 4, 4), normal(6, 4)

    def loss(q, k, v, sinks):
        out, lse = paged_attention(q, k, v, *metadata, sinks=sinks, return_lse=True, **options)
        return (out * d_out).sum() + (lse * d_lse)[:5].sum()

    got = paged_attention_gradients(d_out, *point[:3], *metadata, d_lse=d_lse, sinks=point[3], **options)
    for n, gradient in enumerate(got):
        step = 1e-6 * normal(*gradient.shape)
        ahead, behind = (loss(*point[:n], point[n] + x, *point[n + 1 :]) for x in (step, -step))
        assert float((gradient * step).sum()) == pytest.approx(float(ahead - behind) / 2, rel=1e-6)
    assert not (got.dq[5].any() or got.dk[1, 3].any() or got.dv[0].any())


def test_packed_sequences_are_sdpa_on_each_with_its_gradients():
    q, k, v, d_out = torch.randn(4, 9, 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    bounds, leaves = torch.tensor([0, 4, 4, 9]), [x.clone().requires_grad_() for x in (q, k, v)]
    each = zip(*(x.transpose(0, 1).split([4, 5], 1) for x in leaves), strict=True)
    want = torch.cat([torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True) for x in each], 1)
    torch.testing.assert_close(varlen_attention(q, k, v, bounds), want.transpose(0, 1))
    got = varlen_attention_gradients(d_out, q, k, v, bounds)
    torch.testing.assert_close(got[:3], torch.autograd.grad(want, leaves, d_out.transpose(0, 1)))
