"""The oldest JAX swizzles a buffer that asks for none, so ragged rows need other code there."""

import pytest

from parity._src.cases.case import Case
from tests.emulator import cases
from tests.gate.environments import JAX_VERSIONS, needs_linux

pytestmark = needs_linux


@pytest.mark.full
@pytest.mark.parametrize("head_dim", [80, 64])
def test_hoppers_prefill_takes_rows_whether_or_not_they_are_whole_lines(head_dim):
    case = Case(
        name="rows",
        kv_lens=(1900, 131),
        q_lens=(20, 130),
        q_heads=3,
        kv_heads=1,
        head_dim=head_dim,
        page_size=8,
    )
    launches = cases.check(case, jax=JAX_VERSIONS[0], num_sms=4)
    assert [launch.name for launch in launches] == ["paged_plan", "paged_prefill", "paged_combine"]
