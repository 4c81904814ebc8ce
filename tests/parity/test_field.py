"""The field cases on every implementation, and the answers that are known without a reference."""

import dataclasses
import functools
import math
from fnmatch import fnmatch

import jax
import numpy as np
import pytest

import jax_attn
from parity._src import bridge, runner
from parity._src.cases import field
from tests import emulator
from tests.emulator import batches, covering
from tests.gate import worker
from tests.gate.environments import needs_linux
from tests.marks import full

pytestmark = pytest.mark.optimised
on_both = pytest.mark.parametrize("implementation", ["xla", pytest.param("H100", marks=needs_linux)])

# Compiling takes the time, so the sample has whole families of cases that share a shape.
SAMPLE = {
    "xla": (
        *("*-in-tail-decode", "*-behind-window-prefill", "table-padded-*-decode", "append-padding-decode"),
        *("page-id-*", "length-*", "cu-q-lens-*", "padding-rows", "no-queries", "gqa-28x4-decode"),
        *("head-dim-96-prefill", "masked-splits", "rounded-partials-2-prefill", "large-scores-decode"),
    ),
    "H100": ("nan-in-*", "page-id-*", "append-*-decode", "rounded-partials-2-decode"),
    "A100": ("nan-in-tail-*",),
    "L40S": ("nan-behind-window-decode", "append-padding-prefill"),
}


def by_name(size):
    return {case.name.removeprefix("field/"): case for case in field.cases(size)}


def sampled(where, name, *values):
    marks = () if any(fnmatch(name, pattern) for pattern in SAMPLE[where]) else pytest.mark.full
    return pytest.param(*values, id=f"{where}-{name}", marks=marks)


@pytest.mark.parametrize("case", [sampled("xla", name, case) for name, case in by_name("cpu").items()])
def test_xla_matches_the_reference(case):
    result = runner.run_case(case, "xla")
    assert result.status == "passed", result.record()


def has_a_turn(gpu, number, name, kernel):
    """Every card has the same decode kernel, so beside the H100 one other group takes each of its batches."""
    if gpu == "H100" or name.endswith("speculative"):
        return gpu == "H100"
    in_the_sample = any(fnmatch(name, pattern) for pattern in SAMPLE[gpu])
    return in_the_sample or kernel == "prefill" or number // 2 % 2 == (gpu == "L40S")


@needs_linux
@pytest.mark.parametrize(
    ("gpu", "kernel", "cases"),
    [
        sampled(gpu, name, covering.in_turn(gpu, number), *batch)
        for gpu in covering.GPUS
        for number, (name, batch) in enumerate(batches.field_batches().items())
        if has_a_turn(gpu, number, name, batch[0])
    ],
)
def test_the_compiled_kernels_match_the_reference(gpu, kernel, cases):
    for seed, case in enumerate(cases):
        emulator.check(case, gpu, kernel=kernel, seed=seed)


@pytest.mark.full
def test_a_pool_past_32_bit_offsets():
    """Each case needs 10 GB, so they are one test, and cannot run side by side."""
    worker.dismiss()
    for kernel in "decode", "prefill":
        result = runner.run_case(by_name("full")[f"huge-pool-{kernel}"], "xla")
        assert result.status == "passed", result.record()


def arrays(inputs):
    tensors = (inputs.q, inputs.k_cache, inputs.v_cache, *inputs.metadata)
    return [None if tensor is None else bridge.to_jax(tensor) for tensor in tensors]


@functools.cache
def jitted(**options):
    return jax.jit(functools.partial(jax_attn.paged_attention, return_lse=True, **options))


def attend_here(case, implementation):
    out, lse = jitted(implementation=implementation, **case.options)(*arrays(case.inputs()))
    return np.asarray(out, np.float32), np.asarray(lse)


def attend(name, implementation, **changes):
    """`implementation` is "xla" or a card. The output and LSE come without the batch's padding."""
    own = dataclasses.replace(by_name("cpu")[name], **changes)
    if implementation == "xla":
        return attend_here(own, "xla")
    case = batches.padded_alike([own, batches.field_case(name)])[0]
    results, launches = emulator.call(
        attend_here, case, jax_attn.Pallas(gpu=implementation), gpu=implementation
    )
    assert launches
    return [each[: sum(own.query_counts)] for each in results]


@on_both
@pytest.mark.parametrize(
    ("name", "means"),
    [
        ("causal-alignment", [1.5, 2.0]),
        full("window-left-edge-decode", [3.0]),
        full("window-left-edge-prefill", [2.0, 3.0]),
        full("window-right-edge", [1.5, 2.5, 3.5, 4.0]),
    ],
)
def test_a_ramp_gives_the_mean_visible_position(name, means, implementation):
    out, _ = attend(name, implementation)
    assert [np.unique(row).tolist() for row in out] == [[mean] for mean in means]


@on_both
@pytest.mark.parametrize(
    ("name", "empty"), [("padding-sequences-decode", [1, 2, 3]), full("more-queries-than-keys", [0, 1])]
)
def test_rows_with_no_key_are_zero_with_lse_minus_infinity(name, empty, implementation):
    out, lse = attend(name, implementation)
    assert [row for row in range(4) if not out[row].any()] == empty
    assert [row for row in range(4) if np.isneginf(lse[row]).all()] == empty
    assert np.isfinite(out).all()


@on_both
@pytest.mark.parametrize("name", ["nan-in-tail-decode", full("inf-in-tail-prefill")])
def test_garbage_changes_no_bit(name, implementation):
    np.testing.assert_equal(attend(name, implementation), attend(name, implementation, edits=()))


@on_both
@pytest.mark.parametrize("name", ["page-id-is-pool-size-decode", "length-beyond-table-decode"])
def test_invalid_metadata_is_an_error_on_the_host_and_nan_under_jit(name, implementation):
    out, _ = attend(name, implementation)
    assert np.isnan(out[1]).all() and np.isfinite(out[[0, 2]]).all()

    q, k_cache, v_cache, page_table, kv_lens, _ = arrays(by_name("cpu")[name].inputs())
    on_the_host = "xla" if implementation == "xla" else "interpret"
    with pytest.raises(ValueError, match="sequence 1"):
        jax_attn.paged_attention(
            q, k_cache, v_cache, np.asarray(page_table), np.asarray(kv_lens), implementation=on_the_host
        )


@on_both
def test_the_lse_is_a_natural_log_whole_and_merged(implementation):
    _, whole = attend("lse-base-decode", implementation)
    parts = [attend("lse-base-decode", implementation, kv_lens=(keys,)) for keys in (6, 2)]
    _, merged = jax_attn.merge_states(*map(np.stack, zip(*parts, strict=True)))
    np.testing.assert_allclose([whole, merged], math.log(8), rtol=1e-6)
