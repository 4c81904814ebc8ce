"""`implementation="interpret"` runs the kernels with no CUDA plugin. The emulator's tests cover far more."""

import subprocess
import sys

import pytest

from jax_attn import Pallas
from parity._src import runner
from tests.jax_attn.kernels.test_emulated import MIXED, case
from tests.marks import full

INTERPRETED = {
    "decode": (case((3, 600, 0, 70)), "interpret"),
    "prefill": (MIXED, "interpret"),
    "wide-group": full(case((600, 0, 65), q_heads=20, head_dim=128), Pallas(interpret=True, num_sms=6)),
    "converted-pool": full(case((70, 9), (5, 9), page_size=12, kv_dtype="float8_e4m3fn"), "interpret"),
    "a10-decode": full(case((3, 300, 0, 70)), Pallas(gpu="A10", interpret=True, num_sms=1)),
    "a100-prefill": full(MIXED, Pallas(gpu="A100", interpret=True, num_sms=1)),
}


@pytest.mark.parametrize(("case", "implementation"), INTERPRETED.values(), ids=INTERPRETED)
def test_matches_the_reference(case, implementation):
    result = runner.run_case(case, implementation)
    assert result.status == "passed", result.record()


PLANTED = """
import jax.numpy as jnp, jax_attn
from jax.experimental.pallas import mosaic_gpu as plgpu
plgpu.barrier_wait = lambda barrier: None
q, pool = jnp.ones((1, 2, 64), jnp.bfloat16), jnp.ones((1, 64, 1, 64), jnp.bfloat16)
own = jax_attn.Pallas(gpu="A100", interpret=True)
jax_attn.paged_attention(q, pool, pool, [[0]], [50], implementation=own).item(0)
"""


@pytest.mark.full
def test_race_detection_is_on():
    """In a process of its own, because JAX raises the failure again at exit.

    Without its waits the kernel has other faults too, and the threads' timing decides which comes first.
    """

    def reports_a_race():
        child = subprocess.run([sys.executable, "-c", PLANTED], capture_output=True, text=True, timeout=300)
        assert child.returncode != 0
        return "RACE DETECTED" in child.stderr

    assert any(reports_a_race() for _ in range(4))
