"""Faults planted in the PTX of our own kernels, and the swizzle fault that they once had."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests import emulator
from tests.emulator import batches
from tests.gate.environments import needs_linux

pytestmark = needs_linux

# The field's tests compile these too.
DECODE, PREFILL = (batches.field_case(f"partial-last-tile-{kernel}") for kernel in ("decode", "prefill"))
SPLIT = batches.field_case("rounded-partials-2-decode")
BARRIERS = r"\bbar(rier)?(\.cta|\.warp)?\.sync[^;]*;"
UNORDERED = {"race", "wait", "undefined", "mbarrier", "proxy fence"}  # whichever comes first


def replacing(pattern, replacement=""):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count or "paged_plan" in ptx, f"the kernel has no {pattern}"
        return edited

    return edit


def within_the_block(ptx):
    return replacing(r"\.(acq_rel|acquire|release|sc)\.gpu", r".\1.cta")(ptx)


def wait_for_nothing(ptx):
    return replacing(r"mbarrier\.(?:try|test)_wait\S*\s+([^,]+),[^;]*;", r"mov.pred \1, 1;")(ptx)


@pytest.mark.parametrize(
    ("gpu", "case", "edit", "kinds"),
    [
        pytest.param("H100", PREFILL, replacing(r"wgmma\.fence[^;]*;"), {"wgmma fence"}, id="wgmma.fence"),
        pytest.param("H100", PREFILL, replacing(r"wgmma\.wait[^;]*;"), {"wgmma wait"}, id="wgmma.wait_group"),
        pytest.param("H100", PREFILL, replacing(r"fence\.proxy[^;]*;"), {"proxy fence"}, id="fence.proxy"),
        pytest.param("H100", PREFILL, replacing(r"cp\.async\.bulk\.wait[^;]*;"), {"wait"}, id="store's wait"),
        pytest.param("H100", PREFILL, replacing(r"setmaxnreg\.dec[^;]*;"), {"deadlock"}, id="setmaxnreg"),
        pytest.param("H100", PREFILL, wait_for_nothing, UNORDERED, id="mbarrier's wait"),
        pytest.param("H100", DECODE, replacing(r"cp\.async\.wait[^;]*;"), {"wait"}, id="cp.async's wait"),
        pytest.param("H100", SPLIT, within_the_block, {"race", "scope"}, id="the counter's ordering"),
        pytest.param("H100", DECODE, replacing(BARRIERS), UNORDERED, id="barriers of decode"),
        pytest.param("A100", DECODE, replacing(BARRIERS), UNORDERED, id="barriers of the A100's decode"),
    ],
)
def test_a_dropped_instruction_is_a_fault(gpu, case, edit, kinds):
    emulator.check(case, gpu)
    with pytest.raises(emulator.Fault) as raised:
        emulator.run_case(case, gpu, edit=edit)
    assert raised.value.kind in kinds, raised.value


def test_a_wrong_result_with_no_fault_fails_the_rule():
    result, _ = emulator.run_case(PREFILL, edit=replacing(r"(mma\S*)\.bf16\.bf16", r"\1.f16.f16"))
    assert result.status == "mismatch"


def through_a_landing_buffer(x, choose_no_swizzle):
    """Pages of 4 tokens land row by row, and are loaded a panel of columns at a time."""
    transforms = (plgpu.TilingTransform((1, 64)),) if choose_no_swizzle else ()

    def kernel(x_ref, out_ref, landing, staging, landed):
        @pl.loop(0, len(x))
        def _(row):
            plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(row, 1)], landing.at[pl.ds(row, 1)], landed)
            plgpu.barrier_wait(landed)

        layout = plgpu.Layout.SMEM_GMEM_COPY((32, 64), x.dtype, swizzle=128)
        for columns in (pl.ds(left, 64) for left in range(0, x.shape[1], 64)):
            staging[:, columns] = plgpu.load(landing.at[:, columns], layout=layout, optimized=False)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out_ref)
        plgpu.wait_smem_to_gmem(0)

    tiled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    scratch = [
        *(plgpu.SMEM(x.shape, x.dtype, transforms=each) for each in (transforms, tiled)),
        plgpu.Barrier(),
    ]
    return np.asarray(jax.jit(plgpu.kernel(kernel, out_type=jax.typeof(x), scratch_types=scratch))(x))


def test_a_load_out_of_phase_with_the_swizzle_permutes_the_columns():
    """Given no transform, Mosaic GPU swizzles the buffer, and the interpreter sees nothing wrong."""
    x = np.arange(32 * 128, dtype=np.uint16).reshape(32, 128).view(jnp.bfloat16)
    right, wrong = (
        emulator.call(through_a_landing_buffer, x, choice)[0].view(np.uint16) for choice in (True, False)
    )
    np.testing.assert_array_equal(right, x.view(np.uint16))
    assert (wrong != right).any()
    np.testing.assert_array_equal(np.sort(wrong), right)
