"""Every built-in case, and random ones, through the interpreted kernels of compute capability 8.x."""

import random

import pytest

from jax_attn import Pallas
from parity._src import runner
from parity._src.cases import options, suites
from tests.parity.test_properties import random_case

pytestmark = pytest.mark.full


def check(case, number):
    """The two tables take turns, except where only one card can serve the case."""
    gpu = "L40S" if case.kv_dtype else "A100" if case.head_dim > 128 else ("A100", "L40S")[number // 2 % 2]
    result = runner.run_case(case, Pallas(gpu=gpu, interpret=True))
    if case.kv_dtype and case.head_dim > 128 and result.status == "unsupported":
        assert "shared memory" in result.reason
    else:
        assert result.status == "passed", result.record()


CASES = suites.all_cases("interpreter")


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES.values())), ids=CASES)
def test_a_built_in_case(number, case):
    check(case, number)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_case(seed):
    case = random_case(seed)
    check(options.with_random_options(case, random.Random(seed)) if seed % 2 else case, seed)
