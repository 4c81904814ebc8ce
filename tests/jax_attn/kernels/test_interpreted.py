"""Each way of sharing out the work, and each plain variant, in the interpreter with race detection on."""

import dataclasses
import math
import subprocess
import sys

import pytest

from jax_attn import Pallas
from jax_attn._src.dispatch import Candidate
from jax_attn._src.kernels import tuning
from parity._src import runner
from parity._src.cases import edits
from parity._src.cases.case import Case

TUNING = tuning.look_up("H100", 64)
GARBAGE = (edits.fill_unseen_slots(math.nan), edits.fill_unseen_table_entries(-1))


def case(kv_lens, q_lens=None, **fields):
    defaults = {"q_heads": 5, "kv_heads": 1, "head_dim": 64, "append": True, "edits": GARBAGE}
    return Case(name="", kv_lens=kv_lens, q_lens=q_lens, **defaults | fields)


def with_sms(num_sms):
    return Pallas(interpret=True, num_sms=num_sms)


def varied(kernel, **changes):
    entry = dataclasses.replace(getattr(TUNING, kernel), **changes)
    return Candidate(interpret=True, tuning=dataclasses.replace(TUNING, **{kernel: entry}))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


MIXED = case((400, 130, 0, 290), (30, 1, 2, 12), padded_rows=3)
AMPERE = Pallas(gpu="A100", interpret=True)
STRAY = edits.overwrite("page_table", (0, 9), -1)
CASES = {
    "cluster": (case((600, 0, 65), q_heads=20, head_dim=128), with_sms(6)),
    "cluster-window": full(case((1500, 300), window_size=(300, 0), page_size=16), with_sms(2)),
    "cluster-stray-page": full(case((700, 65), edits=(STRAY,)), with_sms(4)),
    "line": (case((3, 1100, 0, 70), q_heads=4, kv_heads=2, head_dim=128), with_sms(3)),
    "line-many-parts": full(case((2900,), q_heads=12), with_sms(6)),
    "line-stray-page": full(case((1100, 65), edits=(STRAY,)), with_sms(2)),
    "line-two-slices": full(case((700, 9), q_heads=67), with_sms(2)),
    "line-lengths-by-thread": (case((1, 0) * 7 + (900,) + (0, 2) * 6), with_sms(2)),
    "line-lengths-by-vector": full(case((1, 0) * 32 + (4000,) + (0, 2) * 34), with_sms(2)),
    "dealt-then-cut": (case((130, 1500, 40, 140), (1, 3, 26, 1), head_dim=128), with_sms(3)),
    "cut-wide-tile": full(case((1300,), (50,), window_size=(1200, 0), page_size=16), with_sms(5)),
    "cut-stray-page": full(case((1300, 65), (2, 9), edits=(STRAY,)), with_sms(3)),
    "narrow-and-wide-in-one-block": (MIXED, with_sms(1)),
    "a100-line": (case((3, 600, 0, 70), q_heads=4, kv_heads=2, head_dim=128), AMPERE),
    "a100-narrow-and-wide": (MIXED, dataclasses.replace(AMPERE, num_sms=1)),
    "a100-cut": full(case((130, 1500, 40), (1, 3, 26), head_dim=128), AMPERE),
    "a100-two-slices": full(case((400, 9), q_heads=67), AMPERE),
    "no-overlap": full(MIXED, varied("prefill", overlap=False)),
    "no-ping-pong": full(MIXED, varied("prefill", ping_pong=False)),
    "no-narrow-tiles": full(MIXED, varied("prefill", narrow=False)),
    "other-prefill-tiles": full(MIXED, varied("prefill", block_kv=64, stages=3, min_tiles_per_split=2)),
    "no-cluster": full(case((600,)), varied("plain_decode", cluster=1)),
    "no-fused-append": full(case((200, 7)), varied("plain_decode", fused_append=False)),
    "other-decode-tiles": full(
        case((900, 7)), varied("plain_decode", block_kv=128, stages=3, blocks_per_sm=1)
    ),
}


@pytest.mark.parametrize(("case", "implementation"), CASES.values(), ids=CASES)
def test_matches_the_reference(case, implementation):
    result = runner.run_case(case, implementation)
    assert result.status == "passed", result.record()


PLANTED = """
import jax.numpy as jnp, jax_attn
from jax_attn._src.kernels.arch.hopper import Hopper
from jax_attn._src.kernels.common import fragments
from jax_attn._src.kernels.common.pipeline import KVPipeline
from jax_attn._src.kernels.decode.plain.epilogue import QLoader
from jax_attn._src.kernels.prefill.pipeline import ProducerConsumerPipeline
{fault}
q, pool = jnp.ones((1, 2, 64), jnp.bfloat16), jnp.ones((8, 64, 1, 64), jnp.bfloat16)
own = jax_attn.Pallas(gpu={gpu!r}, interpret=True)
jax_attn.paged_attention(q, pool, pool, [range(8)], [500], {cu_q_lens}, implementation=own).item(0)
"""


@pytest.mark.parametrize(
    ("gpu", "cu_q_lens", "fault"),
    [
        ("H100", None, "QLoader.wait = lambda q: fragments.load(q.arch, q.scratch.rows.at[0])"),
        full("H100", None, "Hopper.cluster_sync = lambda *_, **__: None"),
        ("A100", None, "KVPipeline.wait = lambda *_: None"),
        full("A100", [0, 1], "ProducerConsumerPipeline.wait = lambda *_: None"),
    ],
    ids=["queries", "cluster", "a100-decode", "a100-prefill"],
)
def test_a_missing_wait_is_caught(gpu, cu_q_lens, fault):
    """In a process of its own, because JAX raises the failure again at exit."""
    program = [sys.executable, "-c", PLANTED.format(fault=fault, gpu=gpu, cu_q_lens=cu_q_lens)]
    child = subprocess.run(program, capture_output=True, text=True, timeout=300)
    assert child.returncode != 0 and "RACE DETECTED" in child.stderr
