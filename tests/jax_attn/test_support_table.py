"""Holds the tables in docs/kernels.md to what dispatch and the kernels do."""

import dataclasses
import functools
import inspect
import itertools
import pathlib
import re

import jax
import pytest

import jax_attn
from jax_attn._src import dispatch
from jax_attn._src.core.kv_format import is_quantised
from jax_attn._src.kernels import prefill_sm80, select
from jax_attn._src.kernels.cards import CARDS
from parity._src import runner
from parity._src.cases import options
from tests.jax_attn.calls import DECODE, PREFILL

PAGE = (pathlib.Path(__file__).parents[2] / "docs/kernels.md").read_text()
TABLE = dict(re.findall(r"(?m)^\| (.+?) \| (yes|no|converted) \|$", PAGE))
ROUTES = re.findall(r"(?m)^\| (.+?) \| `(\w+_sm\d+)` \| `(\w+_sm\d+)` \| `(\w+_sm\d+)` \|$", PAGE)


def each(field, *values):
    return [{field: value} for value in values]


EXAMPLES = {
    "bfloat16 or float16 queries": each("dtype", "bfloat16", "float16"),
    "float32 queries": each("dtype", "float32"),
    "FP8 pool, e4m3fn or e5m2": [
        *each("kv_dtype", "float8_e4m3fn", "float8_e5m2"),
        *({"head_dim": size, "kv_dtype": "float8_e4m3fn"} for size in (192, 256)),
    ],
    "FP8 queries, `q_scale`": [{"dtype": x, "kv_scales": "heads"} for x in ("float8_e4m3fn", "float8_e5m2")],
    "`Quantized` pool, with a scale for each head or each multiple of 16 channels": [
        {"kv_dtype": "int8", "scale_groups": 1, "head_dim": 72},
        {"kv_dtype": "float8_e4m3fn", "scale_groups": 2, "head_dim": 96},
        options.MLA | {"kv_dtype": "int8", "scale_groups": 9, "q_heads": 128},
    ],
    "`Quantized` pool with other groups of channels": [
        {"kv_dtype": "int8", "scale_groups": 4, "head_dim": 96}
    ],
    "Packed K and V": each("packed", True),
    "`topk_indices`, `topk_block_size`": [
        {"topk": 9, "topk_block_size": 3},
        options.MLA | {"topk": 9, "q_heads": 128},
    ],
    "head_dim 32, 64, 80, 96, 128, 192 or 256": each("head_dim", 32, 64, 80, 96, 128, 192, 256),
    "Any other multiple of 8 up to 512": each("head_dim", 8, 112, 512),
    "V of another width than K, such as 192/128": [{"head_dim": 192, "v_head_dim": 128}, {"v_head_dim": 96}],
    "`v_head_dim` up to 512, of up to 576 channels": [options.MLA | {"q_heads": 128}],
    "Any other head_dim": [*each("head_dim", 59, 520), {"v_head_dim": 12}, options.MLA | {"head_dim": 584}],
    "`attention_chunk`, a traced `window_size`": [{"attention_chunk": 9, "traced_window": True}],
    "`key_range`, `tree_mask`": [{"key_range": "blocks", "tree_columns": 20}],
    "Up to 128 query heads a KV head": each("q_heads", 2, 256),
    "More query heads a KV head": each("q_heads", 258),
    "Page size a multiple of 8": each("page_size", 8, 48, 1000),
    "Any other page size, 1 included": [
        *each("page_size", 1, 12, 100),
        *({"head_dim": size, "page_size": 12} for size in (32, 80, 96, 192, 256)),
    ],
    "`softcap` up to 1,000": each("softcap", 1.0, 1000.0),
    "A larger `softcap`": each("softcap", 1001.0),
    "`causal`, `window_size`, `alibi_slopes`, `sinks`": [
        {"causal": False, "window_size": (3, 1), "alibi": "batch", "sinks": True}
    ],
    "`k_scale`, `v_scale`, a traced `scale`": [{"kv_scales": "heads", "scale": 0.1, "traced_scale": True}],
    "Every `layout`, `layer`, `page_starts`, `q_offsets`": [
        *each("layout", "HND", "HPND", "NH2D"),
        {"layers": 2, "flat_table": True, "kv_lens": (70, 33), "q_offsets": (0, 99)},
    ],
    "`out_dtype`, `num_splits`, `batch_invariant`, `share_prefixes`": [
        {"out_dtype": "float32", "num_splits": 2, "batch_invariant": True}
    ],
}


class Dispatched(Exception):
    """Ends a call once its route is known. tests/parity checks the values."""


def route(case, implementation):
    try:
        assert runner.run_case(case, implementation).status == "unsupported"
    except Dispatched as dispatched:
        return dispatched.args[0]
    return "no"


def test_every_row_has_examples_and_every_option_a_row():
    assert TABLE.keys() == EXAMPLES.keys()
    parameters = inspect.signature(jax_attn.paged_attention).parameters.values()
    options = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    unlisted = {name for name in options if f"`{name}`" not in " ".join(TABLE)}
    assert unlisted == {"return_lse", "implementation"}


@pytest.mark.parametrize("row", EXAMPLES)
def test_the_row_is_true(row, monkeypatch):
    def stop(call, *, target, check):
        raise Dispatched("converted" if target and is_quantised(call.cache.dtype) else "yes")

    monkeypatch.setattr(dispatch, "_attend", stop)
    jax.clear_caches()  # A call that another test traced would not be dispatched again.

    def cell(fields, implementation):
        decode, prefill = (
            route(dataclasses.replace(case, **fields), implementation) for case in (DECODE, PREFILL)
        )
        return decode if decode == prefill else "prefill differs"

    for fields in EXAMPLES[row]:
        assert cell(fields, "xla") == "yes", fields
        for card in "H100", "A100", "A10", "L40S", "B200", "RTX5090":
            assert cell(fields, jax_attn.Pallas(gpu=card)) == TABLE[row], (card, fields)


LATENT = 576


@dataclasses.dataclass
class Shape:
    batch: int
    total_q: int
    group: int
    head_dim: int
    option: str

    @property
    def mean(self):
        return -(-self.total_q // self.batch)

    @property
    def rows(self):
        return self.mean * self.group

    def call(self):
        """As dispatch gets it."""
        integers, reals = (functools.partial(jax.ShapeDtypeStruct, dtype=x) for x in ("int32", "bfloat16"))
        arrays = {
            "q": reals((self.total_q, self.group, self.head_dim)),
            "k_cache": reals((4, 64, 1, self.head_dim)),
            "v_cache": None if self.head_dim == LATENT else reals((4, 64, 1, self.head_dim)),
            "page_table": integers((self.batch, 4)),
            "kv_lens": integers((self.batch,)),
            "cu_q_lens": None if self.option == "decode" else integers((self.batch + 1,)),
        }
        tree = {"tree_mask": jax.ShapeDtypeStruct((self.total_q, 8), bool)}
        arrays |= {
            "tree": tree | {"key_range": integers((self.total_q, 2))},
            "tree and ALiBi": tree | {"alibi_slopes": reals((self.group,))},
            "topk": {"topk_indices": integers((self.total_q, 5))},
        }.get(self.option, {})
        flags = {name: self.option == name for name in ("batch_invariant", "share_prefixes")}
        flags["v_head_dim"] = 512 if self.head_dim == LATENT else None
        with pytest.raises(Dispatched) as dispatched:
            jax.eval_shape(functools.partial(jax_attn.paged_attention, **flags), **arrays)
        return dispatched.value.args[0]


MATCHES = {
    "`topk_indices`": lambda x: x.option == "topk",
    "`batch_invariant`": lambda x: x.option == "batch_invariant",
    "No `cu_q_lens`": lambda x: x.option == "decode",
    "Over 8 queries a sequence": lambda x: x.mean > 8,
    "Over 64 rows, or over 32 above head_dim 192": lambda x: x.rows > (32 if x.head_dim > 192 else 64),
    "Up to 4 queries a sequence, or up to 64 in all": lambda x: x.mean <= 4 or x.total_q <= 64,
    "Over 512 queries in all": lambda x: x.total_q > 512,
    "`share_prefixes`": lambda x: x.option == "share_prefixes",
    "Any other": lambda x: True,
}


def expected(shape, card, on_hopper, on_b200, elsewhere):
    """The table's cell, with the exceptions that follow the table."""
    if shape.option == "tree and ALiBi":
        return elsewhere
    if shape.head_dim <= 256:
        return on_hopper if card.has_wgmma else on_b200 if card.has_tcgen05 else elsewhere
    many, latent = elsewhere == "prefill_sm80" or shape.rows > 32, shape.head_dim == LATENT
    if card.has_wgmma and (latent and shape.group > 32 if shape.option == "topk" else many):
        return "mla_sm90"
    plain = shape.option not in ("topk", "batch_invariant", "share_prefixes")
    return "mla_sm100" if card.has_tcgen05 and latent and many and plain else elsewhere


def test_the_first_row_that_matches_names_the_kernel(monkeypatch):
    def stop(call, implementation):
        raise Dispatched(call)

    monkeypatch.setattr(dispatch, "attend", stop)
    sizes = (3, 3), (8, 64), (8, 65), (9, 65), (200, 800), (200, 801), (70, 512), (70, 513), (1, 9)
    heads = (8, 128), (9, 192), (4, 256), (5, 256), (128, 128), (1, 72), (4, 512), (32, LATENT), (33, LATENT)
    settings = "", "decode", "batch_invariant", "share_prefixes", "tree", "tree and ALiBi", "topk"
    reached = set()
    for size, head, option in itertools.product(sizes, heads, settings):
        shape = Shape(*size, *head, option)
        if option == "decode" and shape.mean > 1:
            continue
        row, *cells = next(route for route in ROUTES if MATCHES[route[0]](shape))
        reached.add(row)
        call = shape.call()
        for card in CARDS.values():
            kernel = select.kernel_for(call, card)
            assert select.name_of(kernel) == expected(shape, card, *cells), (card.name, shape)
            if card.has_wgmma and kernel is prefill_sm80:
                assert kernel.Config.of(call, card).on_wgmma, shape
            reached.add(kernel)
    assert reached == {*MATCHES, *select.KERNELS}
