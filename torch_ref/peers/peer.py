"""What every adapter offers."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch

from torch_ref.peers.problem import Problem


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A call with its set-up behind it."""

    call: Callable[[], Any]  # The timed region. It may be repeated.
    # What `call` returned -> [total_q, q_heads, head_dim]; or the gradients of q, K and V, packed likewise.
    output: Callable[[Any], Any]
    differences: tuple[str, ...]  # How its work differs from the problem as posed.
    plan: Callable[[], object] | None = None  # Must run before `call`. A server does so once for all layers.
    reserved_bytes: Callable[[], int] | None = None  # What `call` uses and does not allocate through torch.


@dataclasses.dataclass(frozen=True)
class Peer:
    """A kernel at one setting. Where the best depends on the case, several share a name."""

    name: str
    obstacle: Callable[[torch.device], str | None]  # Why it cannot run on that device, if it cannot.
    prepare: Callable[[Problem], Prepared]  # Raises NotImplementedError for a problem that it cannot take.
    setting: str = ""


def needs_ampere(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "needs an Ampere GPU or later"
    return None


def needs_module(module: str, package: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # A package built for another torch or CUDA fails in many ways.
        return f"needs the package {package} ({type(error).__name__}: {error})"
    return None


def appending_first(problem: Problem, prepare: Callable[[Problem], Prepared]) -> Prepared:
    """A launch of its own can beat a fused append. `prepare` must not copy the pool that it is given."""
    attention, append = problem.with_separate_append()
    prepared = prepare(attention)
    return dataclasses.replace(prepared, call=lambda: (append(), prepared.call())[1])


def no_append(problem: Problem) -> tuple[str, ...]:
    return ("no append",) if problem.append else ()


def repaged_to(page_size: int, problem: Problem) -> tuple[str, ...]:
    return () if problem.page_size == page_size else (f"repaged to {page_size}",)
