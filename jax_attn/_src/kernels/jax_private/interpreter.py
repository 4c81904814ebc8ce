"""Sets up Mosaic GPU's interpreter.

It runs a kernel as host callbacks. Ours get corrected ones as they are lowered, so JAX's stay as they are.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels.jax_private.scoped import replaced

# Three warpgroups for each of up to five devices under shard_map.
_THREADS = 16


@functools.cache
def parameters() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True)


def corrected() -> contextlib.AbstractContextManager[None]:
    from jax._src import callback

    return replaced(callback, "io_callback", _with_our_callback)


def _with_our_callback(io_callback: Callable[..., Any], function: Any, *args: Any, **keywords: Any) -> Any:
    bound = functools.partial(function)  # A partial of a partial is flattened.
    if ours := _callbacks().get(bound.func):
        function = functools.partial(ours, *bound.args, **bound.keywords)
    return io_callback(function, *args, **keywords)


@functools.cache
def _callbacks() -> dict[Any, Callable[..., Any]]:
    """Ours, by the one of JAX's that each stands in for.

    After a block, JAX resets the clocks but keeps the accesses, so whether two blocks seem to race is chance.
    Blocks do meet harmlessly, as when padding sequences all append to one spare page. And under `shard_map`
    it resets and checks every device while the others still run.
    """
    from jax._src.pallas.mosaic.interpret import thread_map
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as gpu

    def after_block(token: Any) -> Any:
        if gpu._get_shared_memory().num_devices == 1:
            gpu.cluster_finished(token=token)
            gpu.get_races().reads.clear()
            gpu.get_races().writes.clear()
        return token

    def after_kernel(token: Any) -> Any:
        return (
            gpu._assert_no_barriers_allocated(token) if gpu._get_shared_memory().num_devices == 1 else token
        )

    return {
        gpu.cluster_finished: after_block,
        gpu.wgmma: gpu.fail_on_exception(_with_wide_products(inspect.unwrap(gpu.wgmma))),
        gpu._assert_no_barriers_allocated: after_kernel,
        thread_map._thread_map_callback: _on_their_own_threads(thread_map._thread_map_callback),
    }


def _with_wide_products(wgmma: Any) -> Callable[..., Any]:
    """A copy of that callback. In float32, BLAS rounds a row by its place, which breaks `batch_invariant`."""

    @np.errstate(invalid="ignore", over="ignore")
    def matmul(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.matmul(a, b, dtype=np.float64).astype(dtype)

    numpy = types.SimpleNamespace(**vars(np) | {"matmul": matmul})
    copy = types.FunctionType(wgmma.__code__, wgmma.__globals__ | {"np": numpy})
    copy.__kwdefaults__ = wgmma.__kwdefaults__
    return copy


def _on_their_own_threads(start: Any) -> Callable[..., Any]:
    """A copy of the function that starts the warpgroups, which does not deadlock on a host with few cores.

    Each warpgroup is an XLA program, and one that waits at a barrier may hold a thread of XLA's pool, which
    has one a core. A CPU client has at least as many threads as devices, so they run on a client with many.
    """
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=_THREADS)

    def run_on_device(*args: Any) -> None:
        with jax.default_device(client.devices()[0]):
            start.__globals__["_run_jaxpr"](*args)

    return types.FunctionType(start.__code__, start.__globals__ | {"_run_jaxpr": run_on_device})
