"""Each stack's attention step, with its default page size and pool, compiled for an H100."""

import dataclasses
import math

import jax
import pytest

from bench._src.qualify import sglang_step
from jax_attn import Pallas, compat
from jax_attn._src.compat.stacks import _levanter_append
from tests.gate import devices, program
from tests.gate.environments import needs_linux


@dataclasses.dataclass(frozen=True)
class Step:
    stack: str
    rows: int
    batch: int
    layers: int = 1
    kv_heads: int = 8
    head_dim: int = 128
    card = "H100"

    @property
    def pool_shape(self):
        """2 GiB with 8 heads."""
        if self.stack == "levanter":
            return 2**12, 128, 2 * self.kv_heads, self.head_dim
        return sglang_step.Server(2**19, self.batch, 8192).pool_shape(self.kv_heads, self.head_dim)

    def lower(self):
        mesh = jax.sharding.Mesh(devices.described(self.card), "gpu")

        def array(*shape, dtype="int32"):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

        pool = array(*self.pool_shape, dtype="bfloat16")
        heads = 4 * self.kv_heads, self.kv_heads
        q, new = (array(self.rows, count, self.head_dim, dtype="bfloat16") for count in heads)
        lengths, sums, hopper = array(self.batch), array(self.batch + 1), Pallas(gpu=self.card)
        if self.stack == "sglang-jax":

            def layers(tokens, pools, metadata):
                steps = zip(tokens, pools, strict=True)
                return [sglang_step.attend(*own, pool, metadata, hopper) for own, pool in steps]

            metadata = sglang_step.Metadata(lengths, array(2**19), sums, sums, array(3))
            arguments = [(q, new, new)] * self.layers, [pool] * self.layers, metadata
            return jax.jit(layers, donate_argnums=1).lower(*arguments)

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
    assert executable.aliased_bytes == 2 * math.prod(step.pool_shape) > 16 * executable.temporary_bytes


@needs_linux
@pytest.mark.parametrize(("head_dim", "fusions"), [(128, 0), (64, 4)])
def test_a_layer_of_sglang_jaxs_decode_is_one_kernel(head_dim, fusions):
    """The layers share two fusions on the metadata. Narrow heads take three pads and a slice each."""
    launches = program.executable("0.10.2", Step("sglang-jax", 64, 64, layers=3, head_dim=head_dim)).launches
    others = [name for name in launches if name != "fusion"]
    assert others == ["paged_decode"] * 3 and launches.count("fusion") <= 2 + 3 * fusions
