"""Where and on what code a result is obtained."""

import datetime
import importlib.metadata
import os
import platform
from pathlib import Path

import jax
import torch

from bench._src.backends import command_buffers
from bench._src.results import Environment
from bench._src.sources import kernel_hash, tuning_hash

LIBRARIES = (
    "jax",
    "jaxlib",
    "jax-cuda13-plugin",
    "jax-cuda12-plugin",
    "numpy",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "flashinfer-python",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
)
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def current() -> Environment:
    device = jax.devices()[0]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    if device.platform == "gpu" and not torch.cuda.is_available():
        raise RuntimeError("JAX sees a GPU and torch does not; install a CUDA build of torch")
    return Environment(
        platform=device.platform,
        device_kind=device.device_kind,
        memory_bytes=memory_bytes("cuda" if device.platform == "gpu" else "cpu"),
        host=f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        versions=versions,
        kernel_hash=kernel_hash(),
        xla_flags=f"{os.environ.get('XLA_FLAGS', '')} {command_buffers.FLAGS}".strip(),
        tuning_hash=tuning_hash(),
    )


def memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[1]
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))
