"""The options as `help`, an editor and a type checker see them."""

import inspect
import pathlib
import pydoc
import re

import mypy.api
import pytest

import jax_attn
from tests.jax_attn.calls import DECODE, arrays

ROOT = pathlib.Path(__file__).parents[2]
STORAGE = {"k_scale", "v_scale", "layer", "layout", "v_head_dim", "page_starts", "implementation"}
SEEN = {"window_size", "attention_chunk", "key_range", "tree_mask", "topk_indices", "topk_block_size"}
PAGED = {"page_starts", "layer", "layout", "share_prefixes"}
SCORES = {"scale", "q_scale", "causal", "softcap", "alibi_slopes", "sinks", "q_offsets"}
RESULTS = {"out_dtype", "num_splits", "batch_invariant", "share_prefixes", "return_lse"}
OPTIONS = {
    jax_attn.paged_attention: STORAGE | SEEN | SCORES | RESULTS,
    jax_attn.append_and_attend: STORAGE | SEEN | SCORES | RESULTS,
    jax_attn.append_kv: STORAGE,
    jax_attn.check_metadata: SEEN | {"page_starts"},
    jax_attn.varlen_attention: (STORAGE | SEEN | SCORES | RESULTS) - PAGED,
}
every_function = pytest.mark.parametrize("function", OPTIONS)


@every_function
def test_help_shows_every_option_with_its_type_and_default(function):
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert set(re.findall(r"(\w+): [^=:\n]+ = ", shown)) - {"cu_q_lens", "cu_kv_lens"} == OPTIONS[function]
    assert "**" not in str(inspect.signature(function))


def test_the_docstring_explains_every_argument():
    function = jax_attn.paged_attention
    explained = re.findall(r"(?m)^    ([a-z_]+): ", inspect.getdoc(function))
    assert sorted(explained) == sorted(inspect.signature(function).parameters)


@every_function
def test_any_other_keyword_is_refused(function):
    for name in ("windows_size", *OPTIONS[jax_attn.paged_attention] - OPTIONS[function]):
        with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword .*'{name}'"):
            function(**{name: None})


def test_a_missing_argument_is_named():
    arguments = arrays(DECODE)
    del arguments["kv_lens"]
    with pytest.raises(TypeError, match=r"paged_attention\(\) missing .*'kv_lens'"):
        jax_attn.paged_attention(**arguments)


PROGRAM = """
from typing import assert_type

from jax import Array

from jax_attn import Pallas, append_and_attend, append_kv, check_metadata, paged_attention

def use(x: Array, either: bool) -> None:
    assert_type(paged_attention(x, x, x, x, x, window_size=(7, None), implementation=Pallas()), Array)
    assert_type(paged_attention(x, x, None, [[0]], [1], return_lse=True), tuple[Array, Array])
    assert_type(paged_attention(x, x, x, x, x, return_lse=either), Array | tuple[Array, Array])
    out, k, v = append_and_attend(x, x, x, x, x, x, x, k_scale=0.5)
    out, lse, k, v = append_and_attend(x, x, x, x, x, x, x, return_lse=True)
    assert_type(lse, Array)
    k, v = append_kv(k, v, x, x, x, x, layout="HND")
    out, k, v = append_and_attend(x, x, x, x, x, x, x, return_lse=True)  # wrong
    paged_attention(x, x, x, x, x, windows_size=(7, 0))  # wrong
    paged_attention(x, x, x, x, x, implementation="palas")  # wrong
    append_and_attend(x, x, x, x, x, x, x, casual=True)  # wrong
    append_kv(x, x, x, x, x, x, softcap=1.0)  # wrong
    check_metadata(x, x, num_pages=1, page_size=1, layer=0)  # wrong
"""


@pytest.mark.full
def test_mypy_knows_the_options_and_the_results(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # for the project's settings, and the cache that `make lint` leaves
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, _, _ = mypy.api.run([str(program)])
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report
