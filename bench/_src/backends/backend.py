"""One implementation at one setting."""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from bench._src.results import BackendInfo
from bench._src.timing.framework import Framework
from torch_ref.peers import Prepared, Problem


@dataclasses.dataclass(frozen=True)
class OurProblem(Problem):
    """With what only our backends are given. To a peer it is like any other."""

    share_prefixes: bool = False
    batch_invariant: bool = False
    empty_rows: int = 0
    # With `token_scales`, the K and V to append. The pool's own would not be stored alike a second time.
    new: tuple[torch.Tensor | None, ...] = ()


@dataclasses.dataclass(frozen=True)
class OurPrepared(Prepared):
    kernel: str = ""


def named_kernel(forward: str, *, backward: bool) -> str:
    """Where kernels are asked for by name, a gradient comes from the backward kernels or is refused."""
    return "backward" if backward and forward not in ("", "xla") else forward


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    name: str  # Of those that share a name, the fastest on each case is reported.
    prepare: Callable[[Problem], Prepared]
    framework: Framework
    setting: str = ""
    ours: bool = False
    interpreted: bool = False  # Checked, and never timed.
    obstacle: str | None = None  # Why it cannot run here at all.


def describe(backends: Iterable[Backend]) -> list[BackendInfo]:
    """One for each name. It has an obstacle only if every setting has one."""
    by_name: dict[str, BackendInfo] = {}
    for each in backends:
        if each.name not in by_name or not each.obstacle:
            by_name[each.name] = BackendInfo(each.name, each.ours, each.interpreted, each.obstacle)
    return list(by_name.values())
