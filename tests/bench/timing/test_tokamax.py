"""The adapter on tokamax's own XLA implementation, which takes the masks that its kernels take."""

import sys
import types
from unittest import mock

import pytest

from bench._src import backends
from bench._src.backends import tokamax
from bench._src.shape import Shape
from bench._src.timing.measure import measure
from tests.emulator.controls import packages
from tests.gate.environments import needs_linux

pytestmark = [needs_linux, pytest.mark.full]


@pytest.fixture
def backend(monkeypatch):
    unused = {"qwix": types.SimpleNamespace(QArray=type("QArray", (), {})), "xprof.cli.tools": mock.Mock()}
    base = packages.load("tokamax._src.ops.attention.base", unused)
    api = types.SimpleNamespace(base=base, IMPLEMENTATIONS={"mosaic_gpu": base.DotProductAttention()})
    monkeypatch.setitem(sys.modules, tokamax.MODULE, api)
    return backends.peer(tokamax.SETTINGS[0], "cpu", in_jax=True)


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "fields"),
    [
        ((9, 9), (9, 9), {"backward": True, "softcap": 2.0}),
        ((9, 4), (9, 4), {"backward": True, "v_head_dim": 8}),
        ((3, 3), (9, 9), {"window_size": (4, 0)}),
        ((3, 1), (9, 5), {"causal": False}),
    ],
    ids=["batch", "ragged", "chunks", "full"],
)
def test_the_adapter_poses_the_same_problem(backend, q_lens, kv_lens, fields):
    case = Shape(q_lens=q_lens, kv_lens=kv_lens, q_heads=4, kv_heads=2, head_dim=16, packed=True, **fields)
    (found,) = measure(case, [backend], "cpu").values()
    assert found.status == "ok", found.reason
