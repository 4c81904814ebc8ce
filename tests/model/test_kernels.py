"""The model on compiled kernels."""

import re

import pytest

from bench._src.suites.suite import uniform
from tests.gate.environments import needs_linux
from tests.model import __main__ as command
from tests.model import calls, goals, outside, timing

pytestmark = needs_linux


@pytest.mark.full
def test_a_sample_of_the_blocks_gives_the_time_of_them_all():
    case = uniform(8, 1, 2048, append=True)
    few, every = (calls.ours(case, sample=sample) for sample in (200_000, 10**9))
    assert 5 * len(few[0].meter.blocks) < len(every[0].meter.blocks) == every[0].grid[0]
    sampled, whole = (timing.of_call(case, each, timing.Constants.fitted()).us for each in (few, every))
    assert sampled == pytest.approx(whole, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "published_us"),
    [(uniform(16, 1, 8192, append=True), 183.0), (uniform(1, 512, 512, append=True), 18.0)],
    ids=["decode", "prefill"],
)
def test_the_constants_still_give_published_times_that_the_fit_left_out(case, published_us):
    """FlashAttention-3's, in SGLang 0.5.14. If the meter or the model has changed, fit again."""
    modelled = timing.of_outside_call(case, outside.launches(outside.FA4, case), timing.Constants.fitted())
    assert modelled.us == pytest.approx(published_us, rel=0.1)


@pytest.mark.full
def test_a_goal_is_printed_with_its_times_labelled(capsys):
    command.main(["--only", "4,096 from an FP8"])
    *_, heading, goal, case = capsys.readouterr().out.splitlines()
    assert re.search("ours, modelled .* outside, modelled .* published", heading)
    found = re.fullmatch(
        r" +b64-kv4096-h32x8-fp8 +([\d.]+) +\d+ +DRAM \d+% +[\d.]+ vLLM's Triton +183.0", case
    )
    assert float(goal.split()[0]) == pytest.approx(float(found[1]) / 180, abs=0.01)


@pytest.mark.full
def test_the_plan_is_a_small_part_of_a_step_of_256_sequences():
    assert 0 < goals.plan_share() < goals.PLAN_SHARE
