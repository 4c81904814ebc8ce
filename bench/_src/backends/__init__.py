"""Our implementations and the peers, behind one interface."""

import functools

import jax
import torch

from bench._src.backends import gather, jitted_step, triton
from bench._src.backends.backend import Backend
from bench._src.timing import clock
from jax_attn._tools import Implementation, is_interpreted
from torch_ref.peers import PEERS, Peer

__all__ = ["Backend", "on", "ours", "peer"]


def on(device: str) -> list[Backend]:
    return [
        ours("pallas", "pallas" if device == "cuda" else "interpret"),
        ours("xla", "xla"),
        *(peer(adapter, device) for adapter in PEERS),
        *(peer(adapter, device, in_jax=True) for adapter in (*triton.SETTINGS, *gather.SETTINGS)),
    ]


def ours(name: str, implementation: Implementation) -> Backend:
    prepare = functools.partial(jitted_step.ours, implementation)
    return Backend(
        name, prepare, jax.block_until_ready, ours=True, interpreted=is_interpreted(implementation)
    )


def peer(adapter: Peer, device: str, *, in_jax: bool = False) -> Backend:
    wait = jax.block_until_ready if in_jax else clock.torch_wait(device)
    obstacle = adapter.obstacle(torch.device(device))
    return Backend(adapter.name, adapter.prepare, wait, adapter.setting, obstacle=obstacle)
