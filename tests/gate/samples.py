"""The calls that the gate compiles. `test_coverage.py` holds them to the support table."""

import dataclasses
import itertools

from tests.gate.call import Call

STEPS = Call(total_q=None, batch=4, q_heads=32, kv_heads=8, max_pages=16, append=True)
DECODE = Call(total_q=None, batch=200, q_heads=32, kv_heads=8, max_pages=2048, append=True, return_lse=True)

EVERY_TRACED = ("scale", "alibi_slopes", "sinks", "layer", "page_starts", "q_offsets")
# Between them: every option, head_dim, layout and class of page size.
OPTIONS = [
    {
        "traced": EVERY_TRACED,
        "softcap": 30.0,
        "layout": "NH2D",
        "cache_dtype": "float8_e4m3fn",
        "append": True,
    },
    {"softcap": 50.0, "window_size": (4095, 0), "head_dim": 256, "layout": "HND", "return_lse": True},
    {"traced": ("sinks", "scale", "layer", "page_starts"), "softcap": 50.0, "out_dtype": "float32"},
    {"traced": ("alibi_slopes",), "causal": False, "head_dim": 80, "page_size": 48, "layout": "HPND"},
    {"head_dim": 32, "page_size": 8, "max_pages": 512, "batch_invariant": True},
    {"head_dim": 32, "page_size": 12, "max_pages": 512, "cache_dtype": "float8_e5m2", "dtype": "float16"},
    {"head_dim": 96, "page_size": 1000, "max_pages": 2, "out_dtype": "float16", "append": True},
    {"head_dim": 192, "traced": ("q_offsets", "sinks"), "window_size": (3000, 0)},
    {"head_dim": 256, "cache_dtype": "float8_e4m3fn", "traced": ("alibi_slopes",), "out_dtype": "float32"},
    {"page_size": 1, "max_pages": 4096, "traced": ("page_starts",), "append": True},
]


def _variants():
    """Between them, these hold every dtype, head_dim, page size and mask, and the edges of the packing."""
    common = [
        {"page_size": 16, "num_splits": 2, "window_size": (100, 7), "causal": False, "return_lse": True},
        {"page_size": 32, "q_heads": 28, "window_size": (1500, 0), "max_pages": 99, "append": True},
        {"page_size": 128, "head_dim": 64, "q_heads": 21, "kv_heads": 7, "x64": True, "return_lse": True},
        {"page_size": 256, "q_heads": 4, "causal": False, "dtype": "float16"},
        {"page_size": 16, "head_dim": 64, "q_heads": 127, "kv_heads": 1, "dtype": "float16", "append": True},
    ]
    yield from (Call(total_q=total_q, **fields) for fields in common for total_q in (1000, None))
    yield from (Call(total_q=total_q, **fields) for fields in OPTIONS for total_q in (1000, None))
    yield Call(total_q=None, batch=200, traced=EVERY_TRACED, window_size=(2000, 0), page_size=48)
    yield Call(total_q=1, batch=1, batch_invariant=True)
    yield Call(total_q=64, batch=8, append=True, window_size=(500, 0))  # speculative decode
    yield Call(pages=65537)
    yield Call(total_q=None, batch=77, pages=65537, append=True)
    yield Call(tuning=(("ping_pong", False), ("narrow", False)))
    yield dataclasses.replace(STEPS, tuning=(("dependent_launch", False), ("fused_append", False)))


def _on_hopper():
    yield from _variants()
    for rows in (1000, None):
        yield Call(total_q=rows, head_dim=64, q_heads=9, kv_heads=3)  # the default model's
        yield Call(total_q=rows, head_dim=256, page_size=12, append=True)
        yield Call(total_q=rows, attention_chunk=800, traced=("window_size",))
        yield Call(total_q=rows, head_dim=192, page_size=1, max_pages=4096, cache_dtype="float8_e5m2")
    yield Call(head_dim=80, page_size=1, max_pages=4096, traced=EVERY_TRACED, softcap=30.0, return_lse=True)
    for head_dim in (128, 256):
        yield Call(
            head_dim=head_dim, traced=EVERY_TRACED, softcap=30.0, window_size=(900, 0), return_lse=True
        )
    yield from (Call(total_q=None, **each) for each in _UNLIKE_V)
    yield from _hoppers_routes()


def _hoppers_routes():
    """Beyond plain prefill, to `wgmma`."""
    yield from (Call(**each) for each in _UNLIKE_V + _PREFILL_ONLY)
    yield Call(traced=("key_range", "tree_mask"), softcap=30.0, page_size=1, max_pages=4096)
    yield Call(dtype="float8_e4m3fn", traced=("q_scale",), **_E4M3)
    yield Call(head_dim=512)
    yield Call(head_dim=512, page_size=1, max_pages=4096, **_E4M3)
    mla = Call(total_q=None, **_UNLIKE_V[0] | {"q_heads": 128, "append": False})
    yield mla
    yield dataclasses.replace(mla, page_size=1, max_pages=4096, **_E4M3)
    yield dataclasses.replace(mla, total_q=1000, topk=2048, page_size=1, max_pages=4096)
    yield dataclasses.replace(mla, topk=2048, packed_latent=True)
    yield dataclasses.replace(mla, topk=2048, packed_latent=True, q_heads=16, append=True)  # decode's
    yield Call(total_q=None, cache_dtype="int8", scale_groups=2, append=True)


def _on_mma_cards():
    """The two groups take turns, and within each the cards."""
    large, small = (itertools.cycle(group) for group in MMA_CARDS)
    for index, call in enumerate(call for call in _variants() if not call.tuning):
        yield dataclasses.replace(call, gpu=next(large if index // 2 % 2 else small))
    for cards, left_out in zip((large, small), _LEFT_OUT, strict=True):
        yield from (Call(gpu=next(cards), total_q=rows, **each) for each in left_out for rows in (1000, None))
    yield Call(gpu=next(small), head_dim=64, batch_invariant=True)
    yield Call(gpu=next(large), total_q=None, **_UNLIKE_V[0] | {"q_heads": 32}, **_E4M3)
    for cards in large, small:
        yield from (
            Call(gpu=next(cards), total_q=rows, **each) for each in _UNLIKE_V for rows in (1000, None)
        )
        yield from (Call(gpu=next(cards), **each) for each in _PREFILL_ONLY)
    yield Call(traced=("tree_mask", "alibi_slopes"))  # `prefill_sm80` on `wgmma`
    sparse = _UNLIKE_V[0] | {"q_heads": 128, "packed_latent": True, "topk": 2048, "append": False}
    yield Call(gpu="A100", **sparse)
    yield Call(gpu="L40S", total_q=None, **sparse)
    yield Call(gpu="A100", total_q=None, head_dim=256, scale_groups=4, append=True, **_E4M3)
    yield Call(gpu="A10", q_heads=64, cache_dtype="int8", scale_groups=1, topk=16, topk_block_size=128)


def _off_tcgen05(call):
    """`test_blackwell.py` has the B200's own prefill."""
    takes_it = call.gpu == "B200" and call.is_prefill and not call.batch_invariant
    return dataclasses.replace(call, gpu="A100") if takes_it else call


# With 163 KiB of shared memory or more, and with 99. Within a group the kernels' shapes are nearly the same.
MMA_CARDS = ("A100", "B200"), ("A10", "L40S", "RTX5090")
_E4M3, _E5M2 = {"cache_dtype": "float8_e4m3fn"}, {"cache_dtype": "float8_e5m2"}
PACKED_192_128 = {"packed": True, "head_dim": 192, "v_head_dim": 128, "return_lse": True}
_PREFILL_ONLY = [PACKED_192_128, {"cache_dtype": "int8", "scale_groups": 1, "append": True}]
_UNLIKE_V = [
    {"head_dim": 576, "v_head_dim": 512, "latent": True, "q_heads": 16, "kv_heads": 1, "append": True},
    {
        "head_dim": 72,
        "v_head_dim": 40,
        "attention_chunk": 800,
        "traced": ("window_size", "key_range", "tree_mask"),
    },
]
_LEFT_OUT = (
    [
        {"head_dim": 192, "page_size": 1, "max_pages": 4096, "layout": "HND", **_E5M2},
        {"head_dim": 256, "page_size": 12, "layout": "HPND", "num_splits": 2},
        {"head_dim": 64, "q_heads": 127, "kv_heads": 1},
        {"head_dim": 80},
        {"head_dim": 32},
    ],
    [
        {"head_dim": 192, "page_size": 12, "layout": "NH2D", "traced": EVERY_TRACED, **_E4M3},
        {"head_dim": 256, "page_size": 12, "out_dtype": "float32", **_E4M3},
        {"head_dim": 96},
    ],
)
ON_HOPPER, ON_MMA_CARDS = list(_on_hopper()), list(map(_off_tcgen05, _on_mma_cards()))
