"""Where the oldest JAX gets other code than the newest."""

import pytest

from parity._src.cases.case import Case
from tests.emulator import cases
from tests.gate.environments import JAX_VERSIONS, needs_linux

pytestmark = needs_linux


@pytest.mark.full
def test_prefill_pads_and_combines_rows_that_are_no_whole_lines():
    """It has no `concatenate` for the epilogue, and no bulk copy for the combine."""
    case = Case(
        name="rows", kv_lens=(1900, 131), q_lens=(20, 130), q_heads=3, kv_heads=1, head_dim=80, page_size=8
    )
    launches = cases.check(case, jax=JAX_VERSIONS[0], num_sms=4)
    assert [launch.name for launch in launches] == ["paged_plan", "paged_prefill", "paged_combine"]
