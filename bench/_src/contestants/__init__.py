"""Who takes part: our implementations and the peers, behind one interface."""

import functools

import jax
import torch

from bench._src import clock
from bench._src.contestants import compiled, gather, triton
from bench._src.contestants.contestant import Contestant
from jax_attn._tools import Implementation
from torch_ref.peers import PEERS, Peer

__all__ = ["Contestant", "on", "ours", "peer"]


def on(device: str) -> list[Contestant]:
    return [
        ours("pallas", "pallas" if device == "cuda" else "interpret"),
        ours("xla", "xla"),
        *(peer(adapter, device) for adapter in PEERS),
        *(peer(adapter, device, in_jax=True) for adapter in (*triton.SETTINGS, *gather.SETTINGS)),
    ]


def ours(name: str, implementation: Implementation) -> Contestant:
    prepare = functools.partial(compiled.ours, implementation)
    interpreted = implementation == "interpret" or getattr(implementation, "interpret", False)
    return Contestant(name, prepare, jax.block_until_ready, ours=True, interpreted=interpreted)


def peer(adapter: Peer, device: str, *, in_jax: bool = False) -> Contestant:
    wait = jax.block_until_ready if in_jax else clock.torch_wait(device)
    obstacle = adapter.obstacle(torch.device(device))
    return Contestant(adapter.name, adapter.prepare, wait, adapter.setting, obstacle=obstacle)
