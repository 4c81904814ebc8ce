"""The model on a B200's kernels."""

import dataclasses

import pytest

from bench._src.qualify.timed_cases import LONG_PREFILL, MLA_128
from tests.gate.environments import needs_linux
from tests.model import calls, outside, timing

B200 = timing.CARDS["B200"]


@needs_linux
@pytest.mark.full
def test_the_longest_blocks_of_a_prefill_take_as_long_as_flash_attention_4s(monkeypatch):
    """Both kernels start with these, which have the same 256 rows and 16,384 keys. So no sample has a say."""
    monkeypatch.setattr(calls, "sample_for", lambda *_: 1)
    (ours,) = calls.ours(LONG_PREFILL, gpu=B200.name)
    (theirs,) = outside.launches(outside.FA4, LONG_PREFILL, B200)
    assert ours.meter.total.tensor == theirs.meter.total.tensor == 4 * 256 * 16384 * 128
    one_wave = (dataclasses.replace(each, grid=(B200.sms, 1, 1)) for each in (ours, theirs))
    own, other = (timing.of_launch(each, 0, timing.Constants.fitted(B200), B200).us for each in one_wave)
    assert own == pytest.approx(other, rel=0.005)


@needs_linux
@pytest.mark.full
def test_a_pair_loads_each_latent_key_once_and_shared_memory_nearly_keeps_up(monkeypatch):
    monkeypatch.setattr(calls, "sample_for", lambda *_: 1)
    ours, _ = calls.ours(MLA_128, gpu=B200.name)
    keys, total = ours.bytes_read[1] // (576 * 2), ours.meter.total
    assert keys > MLA_128.kv_lens[0] and total.tensor == 2 * 128 * keys * (576 + 512)
    tensor_cycles = total.tensor / (2 * timing.TENSOR_FLOPS)
    assert not total.conflicts and total.wavefronts <= 1.21 * tensor_cycles  # as counted; the goal is under 1
