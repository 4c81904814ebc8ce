"""Each stack's attention step, with its default page size and pool, compiled for an H100."""

import dataclasses
import functools
import math

import jax
import pytest

from jax_attn import Pallas, compat
from jax_attn._src.compat.stacks import _levanter_append
from tests.gate import devices, program
from tests.gate.environments import needs_linux

POOLS = {"sglang-jax": (2**19, 1, 8, 2, 128), "levanter": (2**12, 128, 16, 128)}  # 2 GiB each


@dataclasses.dataclass(frozen=True)
class Step:
    stack: str
    rows: int
    batch: int
    card = "H100"

    def lower(self):
        mesh = jax.sharding.Mesh(devices.described(self.card), "gpu")

        def array(*shape, dtype="int32"):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

        pool = array(*POOLS[self.stack], dtype="bfloat16")
        q, new = (array(self.rows, heads, 128, dtype="bfloat16") for heads in (32, 8))
        lengths, sums, hopper = array(self.batch), array(self.batch + 1), Pallas(gpu=self.card)
        if self.stack == "sglang-jax":
            step = functools.partial(compat.sglang_jax_ragged_paged_attention, implementation=hopper)
            with jax.default_matmul_precision("highest"):  # It sets this on a GPU.
                lists = lengths, array(2**19), sums, sums, array(3)
                return jax.jit(step, donate_argnums=3).lower(q, new, new, pool, *lists, None)

        def step(q, k, v, pool, pages, slots, count, *lists):
            pool = _levanter_append(pool, pages, slots, k, v, count)
            return compat.ragged_paged_attention(q, pool, *lists, implementation=hopper), pool

        places = array(self.rows), array(self.rows), array()
        lists = lengths, array(self.batch, 32), sums, array()
        return jax.jit(step, donate_argnums=3).lower(q, new, new, pool, *places, *lists)


@needs_linux
@pytest.mark.parametrize(
    ("version", "step", "kernel"),
    [
        ("0.10.2", Step("sglang-jax", 1024, 1024), "paged_decode"),
        ("0.10.2", Step("sglang-jax", 4096, 64), "paged_prefill"),
        ("0.11.2", Step("levanter", 256, 256), "paged_decode"),
        ("0.11.2", Step("levanter", 4096, 256), "paged_prefill"),
    ],
    ids=str,
)
def test_a_step_runs_our_kernel_on_the_pool_as_it_lies(version, step, kernel):
    executable = program.executable(version, step)
    assert {name for name in ("paged_decode", "paged_prefill") if name in executable.text} == {kernel}
    assert executable.aliased_bytes == 2 * math.prod(POOLS[step.stack]) > 16 * executable.temporary_bytes
