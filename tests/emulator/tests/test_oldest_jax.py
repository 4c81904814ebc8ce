"""Where the oldest JAX gets other code than the newest."""

import pytest

from parity._src.cases.case import Case
from tests.emulator import cases
from tests.gate.environments import JAX_VERSIONS, needs_linux

pytestmark = needs_linux


@pytest.mark.full
@pytest.mark.parametrize(
    ("head_dim", "names"), [(80, ["paged_prefill"]), (64, ["paged_plan", "paged_prefill", "paged_combine"])]
)
def test_prefill_of_rows_that_are_no_whole_lines_takes_mma(head_dim, names):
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
    assert [launch.name for launch in launches] == names
