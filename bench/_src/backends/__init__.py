"""Our implementations and the peers, behind one interface."""

import functools

import torch

from bench._src.backends import gather, jitted_step, tokamax, triton
from bench._src.backends.backend import Backend
from bench._src.timing import framework
from jax_attn._tools import Implementation, is_interpreted
from torch_ref.peers import PEERS, Peer

__all__ = ["Backend", "on", "ours", "peer"]

IN_JAX = (*triton.SETTINGS, *gather.SETTINGS, *tokamax.SETTINGS)


def on(device: str) -> list[Backend]:
    return [
        ours("pallas", "pallas" if device == "cuda" else "interpret"),
        ours("xla", "xla"),
        *(peer(adapter, device) for adapter in PEERS),
        *(peer(adapter, device, in_jax=True) for adapter in IN_JAX),
    ]


def ours(name: str, implementation: Implementation) -> Backend:
    prepare = functools.partial(jitted_step.ours, implementation)
    return Backend(name, prepare, framework.JAX, ours=True, interpreted=is_interpreted(implementation))


def peer(adapter: Peer, device: str, *, in_jax: bool = False) -> Backend:
    launcher = framework.JAX if in_jax else framework.torch_on(device)
    obstacle = adapter.obstacle(torch.device(device))
    return Backend(adapter.name, adapter.prepare, launcher, adapter.setting, obstacle=obstacle)
