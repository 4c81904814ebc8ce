"""How many trips to L2 in turn the combine within a prefill kernel takes."""

import numpy as np
import pytest

from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import padded
from tests.marks import full

pytestmark = needs_linux


@pytest.mark.parametrize(
    ("gpu", "width", "splits", "trips"),
    [
        ("B200", 128, 2, {1: 1, 64: 4}),
        full("A100", 112, 12, {1: 1 + 2 + 1, 32: 12 + 2 + 4}),
        full("B200", 160, 12, {1: 2 + 2 + 2, 32: 24 + 2 + 8}),
    ],
)
def test_the_last_block_loads_several_vectors_or_partials_at_once(gpu, width, splits, trips):
    """`trips` is by the number of queries. Over nine splits take two levels, with two trips between them."""
    for seed, (queries, limit) in enumerate(trips.items()):
        fields = {"q_lens": (queries,), "padded_rows": 64 - queries, "head_dim": width, "num_splits": splits}
        case = padded([4608], 4608, **fields)
        (launch,) = emulator.check(case, gpu, kernel="prefill", seed=seed, meter=True, garbage="random")
        products = (rounds["tensor"] for rounds in launch.meter.blocks)
        after_the_keys = [len(each) - np.flatnonzero(each)[-1] for each in products if each.any()]
        assert 0 < np.ptp(after_the_keys) <= limit
