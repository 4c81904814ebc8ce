"""What the clocks need to know of whichever framework launches a call."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch


@dataclasses.dataclass(frozen=True)
class Framework:
    wait: Callable[[object], object]  # Blocks until what a call returned is ready.
    stream: Callable[[], torch.cuda.Stream]  # The CUDA stream that it launches on.


def torch_on(device: str) -> Framework:
    return Framework(lambda _: torch.get_device_module(device).synchronize(), torch.cuda.current_stream)


@functools.cache
def _xla_stream() -> torch.cuda.Stream:
    """XLA shows its stream only to a callback inside a program."""
    from jax.experimental.buffer_callback import buffer_callback

    handles: list[int] = []
    x = jnp.zeros(1)
    look = buffer_callback(
        lambda context, *_: handles.append(context.stream), jax.ShapeDtypeStruct(x.shape, x.dtype)
    )
    jax.jit(look)(x).block_until_ready()
    return torch.cuda.ExternalStream(handles[0])


JAX = Framework(jax.block_until_ready, _xla_stream)
