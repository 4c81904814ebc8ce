import dataclasses

import jax.numpy as jnp
import pytest

import jax_attn
from parity._src import runner
from parity._src.cases.case import Case
from parity._src.commands import run_table

STEPS = Case(name="steps", kv_lens=(20, 36), q_heads=2, kv_heads=1, page_size=16, append=True, steps=12)


def with_attention(function):
    return dataclasses.replace(runner.UNFUSED, paged_attention=function)


def test_every_step_is_judged_after_one_trace():
    traces = []

    def counted(*arrays, **options):
        traces.append(options)
        return jax_attn.paged_attention(*arrays, **options)

    result = runner.run_case(dataclasses.replace(STEPS, num_splits=2), "xla", with_attention(counted))
    assert result.status == "passed"
    assert len(result.steps) == 12
    assert [(options["implementation"], options["num_splits"]) for options in traces] == [("xla", 2)]


def test_the_first_wrong_step_is_named():
    def wrong_past_the_first_page(q, k_cache, v_cache, page_table, kv_lens, **options):
        out, lse = jax_attn.paged_attention(q, k_cache, v_cache, page_table, kv_lens, **options)
        return out.at[0, 1].multiply(jnp.where(kv_lens[0] > 16, kv_lens[0], 1).astype(out.dtype)), lse

    result = runner.run_case(STEPS, "xla", with_attention(wrong_past_the_first_page))
    record = result.record()
    assert (record["status"], record["step"]) == ("mismatch", 8)
    assert [share > 1 for share in record["share_by_step"]] == [False] * 8 + [True] * 4
    row = run_table.row(result)
    assert "MISMATCH" in row and "seq 0 row 0 head 1" in row and "8 of 12 steps agree" in row


def test_a_refusal_is_unsupported_with_its_reason():
    result = runner.run_case(dataclasses.replace(STEPS, dtype="float32"), "interpret")
    assert result.status == "unsupported"
    assert "float32" in result.record()["reason"]
    assert result.reason in run_table.row(result)


def test_a_result_of_the_wrong_dtype_is_an_error():
    def widened(q, *arrays, **options):
        out, lse = jax_attn.paged_attention(q, *arrays, **options)
        return out.astype("float32"), lse

    with pytest.raises(TypeError, match="must be bfloat16"):
        runner.run_case(STEPS, "xla", with_attention(widened))
