"""Captures transformers' eager attention. Each model's module has its own copy of the function."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from parity._src.calls import Arguments
from parity._src.recording import rebinding
from parity._src.recording.torch_calls import Watcher

EAGER = "eager_attention_forward"


@contextlib.contextmanager
def installed(watcher: Watcher) -> Iterator[None]:
    seen: set[object] = set()

    def wrap(modules: Iterable[str]) -> None:
        functions = {getattr(sys.modules.get(name), "__dict__", {}).get(EAGER) for name in modules}
        wrappers = {function: _recording(function, watcher) for function in functions - seen if function}
        seen.update(wrappers, wrappers.values())
        stack.enter_context(rebinding.rebound(wrappers))

    def before_forward(layer: torch.nn.Module, _: object) -> None:
        """A model that is loaded inside the block imports its module only then."""
        if type(layer) not in seen:
            seen.add(type(layer))
            wrap(kind.__module__ for kind in type(layer).__mro__)

    with contextlib.ExitStack() as stack:
        wrap([name for name in list(sys.modules) if name.startswith("transformers")])
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(before_forward))
        yield


def _recording(function: Callable[..., tuple[Tensor, ...]], watcher: Watcher) -> rebinding.Function:
    signature = inspect.signature(function)
    qkv = {name: position for position, name in enumerate(list(signature.parameters)[1:4], 1)}

    @functools.wraps(function)
    def recording(*args: object, **kwargs: object) -> tuple[Tensor, ...]:
        return watcher.run(function, args, kwargs, qkv, functools.partial(describe, args, kwargs))

    def describe(args: tuple[object, ...], kwargs: Arguments, result: tuple[Tensor, ...]) -> Arguments:
        named = signature.bind(*args, **kwargs).arguments
        layer, q, k, v, *_ = named.values()
        out, mask = result[0], named.get("attention_mask")
        # It masks only by `attention_mask`. Of the other keywords it reads only those that it declares.
        extra = named.get("kwargs", {})
        options = {name: x for name, x in list(named.items())[4:] if name not in ("kwargs", "sliding_window")}
        options |= {
            "attention_mask": None if mask is None else mask[..., : k.shape[-2]],
            "dropout": named.get("dropout") if getattr(layer, "training", False) else None,
            "sinks": getattr(layer, "sinks", None),
            "position_bias": named.get("position_bias", extra.get("position_bias")),
        }
        arrays = {
            "q": q.to(out.dtype),
            "k": k.to(out.dtype),
            "v": v.to(out.dtype),
            "out": out.transpose(1, 2),
        }
        return options | arrays | {"is_causal": False, "layout": "HND"}

    return recording
