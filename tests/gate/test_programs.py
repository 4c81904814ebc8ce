"""What XLA makes of the programs round the kernels, for an H100."""

import pytest

from tests.gate import model, program
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.soundness import assemblies

pytestmark = [needs_linux, pytest.mark.full]
on_two_versions = pytest.mark.parametrize("jax", JAX_VERSIONS[-2:])


@on_two_versions
def test_the_layers_of_a_step_share_one_work_list(jax):
    one, three = (
        program.executable(jax, Call(layers=layers, traced=("layer",))).launches for layers in (1, 3)
    )
    assert three.count("paged_prefill") == 3
    assert three.count("paged_plan") == 1
    assert len(three) <= len(one) + 2 * 3  # Each further layer has its number and two kernels.


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        (Call(total_q=291, batch=1, max_pages=5, return_lse=True), ["prefill"]),
        (Call(total_q=291, batch=1, max_pages=5, head_dim=80), ["prefill"]),
        (Call(total_q=16384, batch=1, q_heads=32, kv_heads=8, max_pages=256), ["plan", "prefill", "combine"]),
        (
            Call(total_q=2048, batch=256, q_heads=32, kv_heads=8, max_pages=2048, append=True),
            ["append", "plan", "prefill", "combine"],
        ),
    ],
    ids=["short-prompt", "head-dim-80", "long-prompt", "mixed-step"],
)
@on_two_versions
def test_prefill_launches_nothing_but_its_kernels(jax, call, kernels):
    assert sorted(program.executable(jax, call).launches) == sorted(f"paged_{name}" for name in kernels)


@pytest.mark.parametrize("fields", [{}, {"gpu": "A100"}, {"topk": 8192}], ids=str)
def test_num_splits_cannot_ask_for_gigabytes(fields):
    call = Call(total_q=4096, batch=256, q_heads=32, kv_heads=8, max_pages=2048, num_splits=64, **fields)
    temporaries = program.executable(JAX_VERSIONS[-1], call).temporary_bytes
    assert temporaries < 160 * 2**20 and (temporaries == 0) == ("topk" in fields)  # Its tokens fill the card.


@pytest.mark.parametrize("devices", [1, 2])
@on_two_versions
def test_a_model_step_copies_and_gathers_no_pool(jax, devices):
    step = model.ModelStep(devices)
    kernels, executable = assemblies(jax, step, ASSEMBLERS[-1]), program.executable(jax, step)
    assert "paged_decode" in kernels and all(kernel.spilled_bytes == 0 for kernel in kernels.values())
    assert executable.aliased_bytes == 2**33 // devices
    assert executable.temporary_bytes < executable.aliased_bytes / 2 / model.SIZES["num_hidden_layers"] / 4
    assert "all-gather" not in executable.text and ("all-reduce" in executable.text) == (devices > 1)
