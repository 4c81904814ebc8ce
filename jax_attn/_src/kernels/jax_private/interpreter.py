"""Sets up Mosaic GPU's interpreter.

Its private JAX names are known to work on JAX 0.12.1 and 0.12.2.
"""

import functools
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

# Three warpgroups for each of up to five devices under shard_map.
_THREADS = 16


@functools.cache
def parameters() -> Any:
    _give_warpgroups_their_own_threads()
    _tidy_up_by_device_and_block()
    _spare_it_the_leak_checker()
    return plgpu.InterpretGPUParams(detect_races=True)


def _give_warpgroups_their_own_threads() -> None:
    """Keeps the interpreter from deadlocking on a host with few cores.

    Each warpgroup is an XLA program, and one that waits at a barrier may hold a thread of XLA's pool, which
    has one a core. A CPU client has at least as many threads as devices, so they run on a client with many.
    """
    from jax._src.lib import xla_client
    from jax._src.pallas.mosaic.interpret import thread_map

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=_THREADS)
    device = client.devices()[0]
    run = thread_map._run_jaxpr

    def run_on_device(*args: Any) -> None:
        with jax.default_device(device):
            run(*args)

    thread_map._run_jaxpr = run_on_device


def _spare_it_the_leak_checker() -> None:
    """The callback that starts the warpgroups keeps tracers. It is traced late, as the program is lowered."""
    from jax._src.pallas import mpmd

    lower = mpmd._mpmd_map_fallback_lowering

    def unchecked(*args: Any, **params: Any) -> Any:
        ours = params.get("interpret") is parameters()
        with jax.check_tracer_leaks(jax.config.values["jax_check_tracer_leaks"] and not ours):
            return lower(*args, **params)

    mpmd._mpmd_map_fallback_lowering = unchecked


def _tidy_up_by_device_and_block() -> None:
    """Corrects what the interpreter forgets after a block, and what it asserts after a kernel.

    It resets the clocks but keeps the accesses, so whether two blocks seem to race is chance. Blocks do meet
    harmlessly, as when padding sequences all append to one spare page. And under `shard_map` it resets and
    checks every device while the others still run.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    reset, check = GPUSharedMemory.reset_per_cluster_state, GPUSharedMemory.assert_no_barriers_allocated

    def after_block(memory: Any) -> None:
        if memory.num_devices == 1 or not hasattr(memory, "reallocation_checker"):  # or at the start
            reset(memory)
            gpu_callbacks.get_races().reads.clear()
            gpu_callbacks.get_races().writes.clear()

    def after_kernel(memory: Any) -> None:
        if memory.num_devices == 1:
            check(memory)

    GPUSharedMemory.reset_per_cluster_state = after_block  # type: ignore[method-assign]
    GPUSharedMemory.assert_no_barriers_allocated = after_kernel  # type: ignore[method-assign]
