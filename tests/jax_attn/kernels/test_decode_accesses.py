"""Decode's mainloop has no bank conflict, and wastes no sector of the pool."""

import pytest

from parity._src.cases.case import Case
from tests import emulator
from tests.emulator.meter import Counts
from tests.gate.environments import needs_linux
from tests.marks import full

pytestmark = needs_linux
FP8 = {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"}
KEYS = 2048


@pytest.mark.parametrize(
    ("gpu", "fields"),
    [
        ("H100", {}),
        ("H100", FP8),
        full("H100", {"page_size": 1}),
        full("H100", {"head_dim": 64}),
        full("H100", {"q_heads": 32}),
        full("A100", FP8),
    ],
    ids=str,
)
def test_no_bank_conflict_and_no_wasted_sector(gpu, fields):
    case = Case(name="", kv_lens=(KEYS,), num_splits=1, **{"q_heads": 4, "kv_heads": 1} | fields)
    (launch,) = emulator.check(case, gpu, kernel="decode", meter=True)
    looped = [each for each in launch.meter.statements if each.counts.executed >= KEYS // 64]
    loop = sum((each.counts for each in looped), Counts())
    copies = sum((each.counts for each in looped if each.opcode.startswith("cp.async")), Counts())
    pool = 2 * KEYS * case.head_dim * (1 if case.kv_dtype else 2)
    assert loop.tensor == launch.meter.total.tensor > 0
    assert loop.wavefronts == loop.ideal_wavefronts >= pool // 128
    assert pool >= copies.bytes_moved == copies.bytes_used > 0.7 * pool
    # A warp's page ids may be less than a sector.
    assert loop.bytes_wasted < 0.01 * pool
