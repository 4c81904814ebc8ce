"""What this device can do at best, by the clock that times the kernels."""

import functools

import torch

from bench._src import environment
from bench._src.results import Ceilings
from bench._src.timing import clock, framework


def measure(device: str) -> Ceilings:
    on_gpu = device == "cuda"
    size = min(2**32, environment.memory_bytes(device) // 8) if on_gpu else 2**27
    # Most CPUs have no fast bfloat16, and the backends then multiply in float32.
    n, dtypes = (8192, ["bfloat16"]) if on_gpu else (512, ["bfloat16", "float32"])

    source = torch.rand(size // 4, device=device)  # Zeros would run faster.
    launches = [functools.partial(torch.empty_like(source).copy_, source)]
    for dtype in dtypes:
        a, b = torch.randn(2, n, n, dtype=getattr(torch, dtype), device=device)
        launches.append(functools.partial(torch.mm, a, b))
    entries = [clock.Timed(launch, framework.torch_on(device)) for launch in launches]
    for entry in entries:
        entry.host_and_wall_us()
    timings = clock.time_in_turns(entries, device)
    copy_us, *matmul_us = (timing.latency_us.median for timing in timings)
    best_us, dtype = min(zip(matmul_us, dtypes, strict=True))
    method = f"a {size >> 20:,} MiB copy, bytes read plus written; a {n:,}³ matrix product in {dtype}"
    method += "; by CUDA events" if timings[0].by_events else ""
    return Ceilings(2 * source.nbytes / copy_us / 1e3, 2 * n**3 / best_us / 1e6, method)
