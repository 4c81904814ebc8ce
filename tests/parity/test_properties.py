"""Seeded random ragged batches, with garbage wherever no query looks."""

import random

import pytest

from parity._src import runner
from parity._src.cases import options
from parity._src.cases.case import Case
from tests import emulator
from tests.emulator import covering
from tests.gate.environments import needs_linux

pytestmark = pytest.mark.optimised
GROUPS = (1, 5, 128, 7, 2, 33, 8, 127, 3, 64, 4, 65, 16)
PAGE_SIZES = (16, 32, 64, 128, 256)


def random_case(seed, **fixed):
    """Groups and page sizes go round in turn, so that a few seeds cover them. One seed in three is decode."""
    rng = random.Random(seed)
    group, page_size = GROUPS[seed % len(GROUPS)], PAGE_SIZES[seed % len(PAGE_SIZES)]
    kv_heads = rng.choice((1, 2)) if group <= 16 else 1
    longest_q = max(3, min(150, 300 // (group * kv_heads)))

    def sequence():
        edge = rng.choice((page_size, 128)) + rng.choice((-1, 0, 1))
        return rng.randint(1, longest_q), rng.choice((edge, rng.randint(1, 300)))

    empty, no_queries, more_queries = (2, 0), (0, 50), (longest_q, rng.randrange(1, longest_q))
    sequences = [sequence(), sequence(), *rng.sample((empty, no_queries, more_queries), 2)]
    rng.shuffle(sequences)
    q_lens, kv_lens = zip(*sequences, strict=True)
    decode = seed % 3 == 0
    fields = {
        "kv_lens": kv_lens,
        "q_lens": None if decode else q_lens,
        "padded_rows": 0 if decode else rng.choice((0, 1, 9)),
        "q_heads": group * kv_heads,
        "kv_heads": kv_heads,
        "page_size": page_size,
        "head_dim": rng.choice((64, 128)),
        "dtype": rng.choice(("bfloat16", "float16")),
        "causal": rng.random() < 0.6,
        "window_size": (rng.choice((-1, -1, 0, 17, rng.randrange(200))), rng.choice((-1, 0, 1, 40))),
        "scale": rng.choice((None, None, 0.03, 0.4)),
        "num_splits": rng.choice((None, 1, 2, 3, 7 if decode or group <= 16 else 2)),
        "append": rng.random() < 0.5,
        "spare_pages": rng.randrange(3),
        "spare_columns": rng.randrange(3),
    }
    return Case(name=f"random/{seed}", seed=seed, edits=options.GARBAGE, **fields | fixed)


def seeds(sample, full):
    return [pytest.param(seed, marks=() if seed < sample else pytest.mark.full) for seed in range(full)]


def check_xla(case):
    result = runner.run_case(case, "xla")
    assert result.status == "passed", (case, result.record())


def check_compiled(case):
    """The cards take turns, and so do a whole card and a few SMs."""
    gpu = covering.in_turn(("H100", "A100", "H100", "L40S")[case.seed % 4], case.seed // 4)
    emulator.check(case, gpu, seed=case.seed, num_sms=(3, None, 7)[case.seed // 2 % 3])


@pytest.mark.parametrize("seed", seeds(4, 13))
def test_xla(seed):
    check_xla(random_case(seed))


@needs_linux
@pytest.mark.parametrize("seed", seeds(2, 13))
def test_the_compiled_kernels(seed):
    check_compiled(random_case(seed))


@pytest.mark.parametrize("seed", seeds(3, 10))
def test_xla_with_options(seed):
    dtype = {"dtype": "float32"} if seed % 4 == 1 else {}
    check_xla(options.with_random_options(random_case(seed, **dtype), random.Random(seed)))


@needs_linux
@pytest.mark.parametrize("seed", seeds(1, 6))
def test_the_compiled_kernels_with_options(seed):
    check_compiled(options.with_random_options(random_case(seed), random.Random(f"compiled {seed}")))


@pytest.mark.parametrize("seed", seeds(2, 10))
def test_xla_in_float32_and_at_odd_sizes(seed):
    rng = random.Random(f"odd {seed}")
    odd = {"head_dim": rng.choice((1, 7, 59, 80, 256)), "page_size": rng.choice((1, 3, 24, 100, 1000))}
    check_xla(random_case(seed, dtype=("float32", "bfloat16", "float32", "float16")[seed % 4], **odd))
